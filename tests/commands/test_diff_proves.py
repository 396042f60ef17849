"""`diff` with `convert`'s flags passes every output, and fails after any small change to it."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import cases, layouts, tampering
from tests.support.cases import case

OUTPUTS = {
    "out.pt": [],
    "out.safetensors": ["--dtype", "bfloat16"],
    "shards": ["--to", "pt", "--max-shard-size", "2kB"],
    "folder": [],
    "cast": ["--dtype", "float16"],
    "merged": ["--merge-lora", "--dtype", "float32"],
    "with_value": ["--with-value"],
    "out.gguf": ["--dtype", "q8_0"],
    "policy": [],
}
CHANGES = [tampering.change_one_bit, tampering.swap_two, tampering.remove_one]


def list_flags(one, output):
    flags = {f"--{key}": value for key, value in one.choice.items()}
    if one.base.exists() and output != "policy":
        flags["--base"] = one.base
    if alpha := one.spec.get("merged", {}).get("lora_alpha"):
        flags["--lora-alpha"] = alpha
    if "." in output and (model := one.name_of(next(iter(one.models)))):
        flags["--model"] = model
    if output == "policy" and one.settings:
        (flags["--set"],) = map("=".join, one.settings.items())
    return [*OUTPUTS[output], *(word for pair in flags.items() for word in pair)]


def assert_proves(cli, source, output, flags):
    assert cli("diff", source, output, *flags, "--json").json["max_abs"] == 0
    shutil.move(output, "whole")
    for change in [*CHANGES, None]:
        (shutil.copytree if Path("whole").is_dir() else shutil.copy)("whole", output)
        weights = tampering.find_weights(output)
        if tampering.edit_tensors(weights, change) if change else tampering.change_setting(output):
            # A shard that lacks a tensor of its index is damaged.
            is_damaged = change is tampering.remove_one and "-of-" in weights.name
            said = cli("diff", source, output, *flags, exits=4 if is_damaged else 1).err
            assert not is_damaged or f"{weights.name} doesn't match" in said
        (shutil.rmtree if Path(output).is_dir() else Path.unlink)(Path(output))
    (shutil.rmtree if Path("whole").is_dir() else Path.unlink)(Path("whole"))


def write(cli, source, output, flags):
    """Return whether this kind of output suits the source."""
    command = "extract-policy" if output == "policy" else "convert"
    return cli(command, source, output, *flags, "--no-sync", exits=None).code == 0


def list_expected_outputs(name):
    """The outputs that must not be refused, so that none is passed over by accident."""
    one = case(name)
    expected = {"out.pt", "out.safetensors", "shards", "folder"}
    if "merged" in one.spec:
        expected.add("merged")
    is_stock = not re.search("code|custom|lone|only|export|bare|dicts|mask", name)
    return expected | {"policy"} if is_stock and name in cases.having("episodes") else expected


@pytest.mark.parametrize("name", cases.names())
def test_every_fixture_and_every_kind_of_output(cli, name):
    one = case(name)
    is_policy = name.startswith(("rllib", "rl-games", "rsl", "sample", "sb3", "skrl", "tune"))
    unsuitable = ("merged", "with_value", "out.gguf", "cast") if is_policy else ("policy",)
    written = []
    for output in (output for output in OUTPUTS if output not in unsuitable):
        if write(cli, one.source, output, flags := list_flags(one, output)):
            assert_proves(cli, one.source, output, flags)
            written.append(output)
    assert set(written) >= list_expected_outputs(name)


@pytest.mark.parametrize("name", ["dcp-safetensors", "ray-train", "zero3-ulysses"])
def test_other_layouts(cli, name):
    source = layouts.LAYOUTS / name / "input"
    assert write(cli, source, "folder", ["--to", "safetensors"])
    assert_proves(cli, source, "folder", ["--to", "safetensors"])


@pytest.mark.parametrize("dtype", ["q8_0", "bfloat16", "float32"])
def test_gguf(cli, dtype):
    chat = cases.ROOT / "fixtures" / "chat"
    flags = ["--base", chat / "base", "--dtype", dtype]
    assert write(cli, chat / "run", "out.gguf", flags)
    cli("diff", chat / "base", "out.gguf", *flags, exits=1)
    assert_proves(cli, chat / "run", "out.gguf", flags)
