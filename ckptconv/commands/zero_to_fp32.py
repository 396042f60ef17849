"""DeepSpeed's zero_to_fp32.py, with its flags, its file names and its habits."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptconv.commands.output import OutputReport, Progress, Writing, publish
from ckptconv.commands.recipe import Recipe, plan_models
from ckptconv.commands.source import Source, find
from ckptconv.errors import UnsupportedError
from ckptconv.readers.deepspeed import reader as deepspeed
from ckptconv.runs.choose import Choice, choose
from ckptconv.storage.destination import Rules
from ckptconv.storage.tree import Folder

# Both formats' old files go, since from_pretrained would prefer a stale model.safetensors.
_WEIGHTS = re.compile(
    r"(pytorch_model(-\d+-of-\d+)?\.bin|model(-\d+-of-\d+)?\.safetensors)(\.index\.json)?"
)


def zero_to_fp32(
    src: str,
    dst: str,
    *,
    max_shard_size: str = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    dry_run: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> OutputReport:
    """Names stay as DeepSpeed has them, so an RLHF role's prefix is not removed."""
    recipe = Recipe.parse(dst, None, "float32", max_shard_size)
    if not recipe.is_one_file:
        recipe = replace(recipe, format="safetensors" if safe_serialization else "pt")
    place, run = find(src)
    folder = choose(run, Choice(tag)).folders[0] if run and run.kind == "deepspeed" else place
    if not isinstance(folder, Folder) or not deepspeed.find(folder):
        raise UnsupportedError(
            f"{place.label} is not a DeepSpeed checkpoint. Pass the folder that has `latest` in it,"
            " or use `ckptconv convert`."
        )
    source = Source(src, place, deepspeed.read(folder, exclude_frozen_parameters), run)
    if source.load(None)["model"].lacks_frozen:  # the script writes what is there, and so do we
        recipe = replace(recipe, include=["*"])
    rules = Rules(True, sync, None if recipe.is_one_file else _WEIGHTS)
    return publish(
        plan_models(source, None, recipe), dst, Writing(rules, dry_run, progress=progress)
    )
