from functools import partial
from typing import Annotated

from ckptconv.cli import options as o
from ckptconv.cli import summary, terminal
from ckptconv.commands.extract_policy import extract_policy


def command(
    src: o.Src,
    dst: Annotated[str, o.place("DST", "The policy folder to write.")],
    policy: o.Policy = None,
    model: o.Model = None,
    with_value: o.WithValue = False,
    onnx: o.Onnx = False,
    settings: o.Settings = None,
    weights_only: o.WeightsOnly = False,
    trust: o.Trust = False,
    python: o.Python = None,
    dtype: o.Dtype = None,
    base: o.Base = None,
    merge_lora: o.MergeLora = False,
    lora_alpha: o.LoraAlpha = None,
    max_shard_size: o.MaxShardSize = "5GB",
    tag: o.Tag = None,
    trial: o.Trial = None,
    iteration: o.Iteration = None,
    best: o.Best = None,
    mode: o.Mode = None,
    push: o.Push = None,
    revision: o.Revision = None,
    public: o.Public = False,
    force: o.Force = False,
    dry_run: o.DryRun = False,
    no_sync: o.NoSync = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Write a policy that acts without its framework.

    It runs on NumPy, torch or onnxruntime, with its filter and action scaling. From a language
    model's RLHF run, this writes the actor as a Hugging Face folder.

    \b
    Examples:
      ckptconv extract-policy checkpoint_000010 policy --onnx
      ckptconv extract-policy tune_run policy --best METRIC --mode max
      ckptconv extract-policy rlhf_run models --with-value --base org/name
    """
    if trust:
        terminal.warn(summary.TRUST_WARNING)
    work = partial(
        extract_policy, src, dst, policy=policy or model, with_value=with_value, onnx=onnx,
        settings=o.pairs("--set", settings), weights_only=weights_only, trust=trust, python=python,
        dtype=dtype, base=base, merge_lora=merge_lora, lora_alpha=lora_alpha,
        max_shard_size=max_shard_size, tag=tag, trial=trial, iteration=iteration, best=best,
        mode=mode, force=force, dry_run=dry_run, sync=not no_sync,
    )  # fmt: skip
    summary.write(work, o.hub_target(push, revision, public, dst), as_json, quiet)
