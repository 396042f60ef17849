"""`ckptconv zero-to-fp32`."""

from dataclasses import replace
from typing import Annotated

from ckptconv.cli.display.summary import OutputRun
from ckptconv.cli.flags import (
    FLAGS,
    Flag,
    FlagValues,
    argument,
    list_keywords,
    pick_keywords,
    switch,
    takes_flags,
)
from ckptconv.commands.zero_to_fp32.command import zero_to_fp32
from ckptconv.warning_kinds import make_no_effect_warning

_SCRIPT_HEADING = "The script's flags"
_IGNORED_FLAGS = {  # and why each has no effect
    "debug": "there is nothing more to print",
    "force": "the weights are replaced without it",
}
_Src = Annotated[str, argument("CHECKPOINT_DIR", "the folder that has `latest` in it")]
_Dst = Annotated[str, argument("OUTPUT_DIR", "a folder, which may exist; or one file")]


@takes_flags(
    *list_keywords(zero_to_fp32),
    "force",
    max_shard_size=replace(
        FLAGS["max_shard_size"], names="--max_shard_size", heading=_SCRIPT_HEADING
    ),
    safe_serialization=switch(
        _SCRIPT_HEADING, "write safetensors, not .bin", "--safe_serialization"
    ),
    tag=Flag("TAG", _SCRIPT_HEADING, "instead of the one in `latest`", names="-t --tag"),
    exclude_frozen_parameters=switch(
        _SCRIPT_HEADING, "leave frozen parameters out", "--exclude_frozen_parameters"
    ),
    debug=switch(_SCRIPT_HEADING, "accepted, and does nothing", "-d --debug"),
)
def run(src: _Src, dst: _Dst, flags: FlagValues) -> None:
    """Stand in for DeepSpeed's zero_to_fp32.py. As that script does, this replaces
    the weights in OUTPUT_DIR without asking.

    \b
    Example:
      ckptconv zero-to-fp32 checkpoint-500 checkpoint-500 --safe_serialization
    """
    output_run = OutputRun(dst, flags)
    for name, why in _IGNORED_FLAGS.items():
        if flags[name]:
            output_run.warnings.append(make_no_effect_warning(f"--{name}", why))
    with output_run.progress_bar() as progress:
        report = zero_to_fp32(src, dst, **pick_keywords(zero_to_fp32, flags), progress=progress)
    output_run.finish(report)
