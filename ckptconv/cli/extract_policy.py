"""Write a policy that acts without its framework, on NumPy, torch or
onnxruntime. From a language model's run, write the actor.

Examples:
  ckptconv extract-policy checkpoint_000010 policy --onnx
  ckptconv extract-policy tune_run policy --best episode_reward_mean --mode max
  ckptconv extract-policy rlhf_run models --with-value --base org/name
"""

from argparse import ArgumentParser
from typing import Any

from ckptconv.cli import options as o
from ckptconv.cli import summary, terminal
from ckptconv.commands.extract_policy import extract_policy


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("src", **o.SRC)
    parser.add_argument("dst", **o.value("DST", "the folder to write"))
    o.add(parser, "choosing", o.POLICY | o.MODEL | o.CHOOSING)
    o.add(parser, "extracting", o.WITH_VALUE | o.EXTRACTING)
    o.add(parser, "for a language model", o.LANGUAGE)
    o.add(parser, "writing", o.WRITING | o.PUSHING | o.PRINTING)


def run(policy: str | None, model: str | None, **options: Any) -> None:
    if options["trust"]:
        terminal.warn(summary.TRUST_WARNING)
    summary.write(extract_policy, policy=policy or model, **options)
