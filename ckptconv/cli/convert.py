"""Write weights as .pt, safetensors or a Hugging Face folder.

Examples:
  ckptconv convert checkpoint_000010 weights.pt
  ckptconv convert zero_run model --base org/name --dtype bfloat16
  ckptconv convert adapter merged --base org/name --merge-lora
"""

from argparse import ArgumentParser
from typing import Any

from ckptconv.cli import options as o
from ckptconv.cli import summary
from ckptconv.commands.convert import convert

_RAY = o.value("ADDRESS", "write each file as a task on a Ray cluster", nargs="?", const="auto")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("src", **o.SRC)
    parser.add_argument("dst", **o.value("DST", "a .pt or .safetensors file, or else a folder"))
    o.add(parser, "choosing", o.MODEL | o.CHOOSING)
    o.add(parser, "changing", o.TENSORS | o.LANGUAGE | o.WITH_VALUE)
    o.add(parser, "writing", o.WRITING | {"--ray": _RAY} | o.PUSHING | o.PRINTING)


def run(**options: Any) -> None:
    summary.write(convert, **options)
