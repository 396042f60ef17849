from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckptconv.commands.output import OutputReport, Progress, Writing, publish
from ckptconv.commands.recipe import Recipe, plan_models
from ckptconv.commands.source import open_source
from ckptconv.runs.choose import Choice
from ckptconv.storage.destination import Rules
from ckptconv.storage.locate import PathLike


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    model: str | None = None,
    to: str | None = None,
    dtype: object = None,
    base: PathLike | None = None,
    merge_lora: bool = False,
    lora_alpha: float | None = None,
    with_value: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    unwrap: bool = False,
    max_shard_size: str | int = "5GB",
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    sync: bool = True,
    ray: str | None = None,
    progress: Progress | None = None,
) -> OutputReport:
    """Write a checkpoint's weights as a torch file, safetensors or a Hugging Face folder.

    The arguments are the flags of `ckptconv convert`. `progress` is called with the bytes done
    and the bytes in all, from several threads but never at once.
    """
    recipe = Recipe.parse(
        dst, to, dtype, max_shard_size, include, exclude, base=base, merge_lora=merge_lora,
        lora_alpha=lora_alpha, with_value=with_value, rename=rename or {}, unwrap=unwrap,
    )  # fmt: skip
    source = open_source(src, Choice(tag, trial, iteration, best, mode))
    writing = Writing(Rules(force, sync), dry_run, ray, progress)
    return publish(plan_models(source, model, recipe), dst, writing)
