"""Plans a conversion with the file names and behaviour of DeepSpeed's zero_to_fp32.py."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptconv.errors import Suggestion, UnsupportedError, UsageError
from ckptconv.frameworks.deepspeed import reader as deepspeed_reader
from ckptconv.frameworks.deepspeed import run as deepspeed_run
from ckptconv.frameworks.deepspeed.tag import read as read_tag
from ckptconv.pipeline.convert import plan_models
from ckptconv.pipeline.opening import Input, Located
from ckptconv.pipeline.options import ConvertOptions, Layout, NameOptions, choose_layout
from ckptconv.pipeline.output import Output
from ckptconv.runs.select import SelectOptions, select_checkpoint
from ckptconv.storage.tree import Folder
from ckptconv.transforms import completeness
from ckptconv.writers.formats import PT, SAFETENSORS

# Old weights in both formats are removed, or from_pretrained would prefer a stale safetensors file.
REPLACED_FILES = re.compile(f"{PT.files.weights.pattern}|{SAFETENSORS.files.weights.pattern}")


def make_script_layout(dst: str, safe_serialization: bool, max_shard_size: str) -> Layout:
    """Return the script's layout: only weight shards, or one file as its older versions wrote."""
    layout = choose_layout(dst, None, max_shard_size)
    if layout.is_one_file:
        return layout
    return replace(layout, format=SAFETENSORS if safe_serialization else PT)


def plan_script_output(
    located: Located, tag: str | None, options: ConvertOptions, exclude_frozen: bool
) -> Output:
    """Plan the output with DeepSpeed's own tensor names, so an RLHF role's prefix is kept."""
    tag_folder = _find_tag_folder(located, tag)
    checkpoint = read_tag(tag_folder, exclude_frozen)
    source = Input(**vars(located), checkpoint=checkpoint, folders=[tag_folder])
    if problem := completeness.describe_missing_frozen(source.load(None)["model"], None):
        if not exclude_frozen:
            exclude = Suggestion("Or write only what was saved:", ["--exclude_frozen_parameters"])
            raise UsageError(f"{problem} `ckptconv convert` takes them from a --base.", [exclude])
        options = replace(options, naming=NameOptions(include=("*",)))
    output = plan_models(source, None, options)
    # The script is often told to write beside `latest`, so only the tags count as its input.
    other_tags = deepspeed_run.list_tags(tag_folder.parent).values()
    output.input_paths = [folder.path for folder in (tag_folder, *other_tags)]
    return output


def _find_tag_folder(located: Located, tag: str | None) -> Folder:
    folder = located.location
    if located.run and located.run.kind == "deepspeed":
        folder = select_checkpoint(located.run, SelectOptions(tag=tag)).ref.folders[0]
    if not isinstance(folder, Folder) or not deepspeed_reader.find(folder):
        raise UnsupportedError(
            f"{located.location.label} is not a DeepSpeed checkpoint. "
            "Pass the folder that has `latest` in it, or use `ckptconv convert`."
        )
    return folder
