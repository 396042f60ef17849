"""Stand in for DeepSpeed's zero_to_fp32.py. As that script does, this replaces
the weights in OUTPUT_DIR without asking.

Example:
  ckptconv zero-to-fp32 checkpoint-500 checkpoint-500 --safe_serialization
"""

from argparse import ArgumentParser
from typing import Any

from ckptconv.cli import options as o
from ckptconv.cli import summary
from ckptconv.commands.zero_to_fp32 import zero_to_fp32

_THE_SCRIPTS = {
    "--max_shard_size": o.LANGUAGE["--max-shard-size"],
    "--safe_serialization": o.switch("write safetensors, not .bin"),
    "-t --tag": o.value("TAG", "instead of the one in `latest`"),
    "--exclude_frozen_parameters": o.switch("leave frozen parameters out"),
    "-d --debug": o.switch("accepted, and does nothing"),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("src", **o.value("CHECKPOINT_DIR", "the folder that has `latest` in it"))
    parser.add_argument("dst", **o.value("OUTPUT_DIR", "a folder, which may exist; or one file"))
    o.add(parser, "the script's flags", _THE_SCRIPTS)
    o.add(parser, "writing", o.WRITING | o.PRINTING)


def run(debug: bool, force: bool, **options: Any) -> None:
    summary.write(zero_to_fp32, **options)
