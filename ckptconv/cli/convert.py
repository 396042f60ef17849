from functools import partial
from typing import Annotated

from ckptconv.cli import options as o
from ckptconv.cli import summary
from ckptconv.commands.convert import convert


def command(
    src: o.Src,
    dst: Annotated[str, o.place("DST", "A .pt or .safetensors file, or else a folder.")],
    model: o.Model = None,
    to: o.To = None,
    dtype: o.Dtype = None,
    base: o.Base = None,
    merge_lora: o.MergeLora = False,
    lora_alpha: o.LoraAlpha = None,
    with_value: o.WithValue = False,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rename: o.Rename = None,
    unwrap: o.Unwrap = False,
    max_shard_size: o.MaxShardSize = "5GB",
    tag: o.Tag = None,
    trial: o.Trial = None,
    iteration: o.Iteration = None,
    best: o.Best = None,
    mode: o.Mode = None,
    ray: Annotated[
        str | None, o.flag("--ray", "Write each file as a task on a Ray cluster.", "[ADDRESS]")
    ] = None,
    push: o.Push = None,
    revision: o.Revision = None,
    public: o.Public = False,
    force: o.Force = False,
    dry_run: o.DryRun = False,
    no_sync: o.NoSync = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Write weights as .pt, safetensors or a Hugging Face folder.

    \b
    Examples:
      ckptconv convert checkpoint_000010 weights.pt
      ckptconv convert zero_run model --base org/name --dtype bfloat16
      ckptconv convert adapter merged --base org/name --merge-lora
    """
    work = partial(
        convert, src, dst, model=model, to=to, dtype=dtype, base=base, merge_lora=merge_lora,
        lora_alpha=lora_alpha, with_value=with_value, include=include or (), exclude=exclude or (),
        rename=o.pairs("--rename", rename), unwrap=unwrap, max_shard_size=max_shard_size,
        tag=tag, trial=trial, iteration=iteration, best=best, mode=mode,
        force=force, dry_run=dry_run, sync=not no_sync, ray=ray,
    )  # fmt: skip
    summary.write(work, o.hub_target(push, revision, public, dst), as_json, quiet)
