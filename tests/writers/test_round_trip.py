"""Random state dicts go from real torch, through us, and back to real torch."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import ckptconv
from ckptconv.writers import zip_file
from tests.support import zero
from tests.support.cases import case, contents, described

DTYPES = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.complex64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.bool,
]


@st.composite
def tensors(draw):
    shape, dtype = draw(st.lists(st.integers(0, 5), max_size=3)), draw(st.sampled_from(DTYPES))
    tensor = (
        torch.rand(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 9)))) * 99
    ).to(dtype)
    views = [lambda t: t, lambda t: t.expand(2, *shape)]
    views += [lambda t: t.transpose(0, -1), lambda t: t[1::2]] if shape else []
    return draw(st.sampled_from(views))(tensor)


@given(
    st.dictionaries(st.text(max_size=8).map("x.{}".format), tensors(), min_size=1, max_size=5),
    st.booleans(),
)
def test_any_state_dict(state, is_zip):
    is_old_enough = all(t.dtype in DTYPES[:4] for t in state.values())
    torch.save(state, "in.pt", _use_new_zipfile_serialization=is_zip or not is_old_enough)
    ckptconv.convert("in.pt", "a.safetensors", force=True, sync=False)
    ckptconv.convert("a.safetensors", "b.pt", force=True, sync=False)
    assert described(load_file("a.safetensors")) == described(state)
    assert described(torch.load("b.pt", weights_only=True, mmap=True)) == described(state)
    with zipfile.ZipFile("b.pt") as archive:
        assert archive.testzip() is None


def test_tensors_of_many_chunks():
    state = zero.random_weights((700, 1001), (3,), (1200, 999))
    state["layer2.weight"] = state["layer2.weight"].T
    torch.save(state, "in.pt")
    ckptconv.convert("in.pt", "a.safetensors")
    assert ckptconv.convert("a.safetensors", "b.pt").checksums.verified == ["a.safetensors"]
    assert described(torch.load("b.pt")) == described(state)
    with zipfile.ZipFile("b.pt") as archive:
        assert archive.testzip() is None


def test_the_zip64_fields_are_where_readers_look():
    class Large:
        nbytes = 5 << 30

    plan = zip_file.plan("", [("large", Large()), ("after", b"xy")])
    with open("sparse.zip", "wb") as file:
        for part in plan.parts:
            file.write(part) if isinstance(part, bytes) else file.seek(part.nbytes, 1)
    with zipfile.ZipFile("sparse.zip") as archive:
        assert [entry.file_size for entry in archive.infolist()] == [5 << 30, 2]
        assert archive.getinfo("after").header_offset > 5 << 30


@pytest.mark.parametrize(
    ("to", "stem", "load"),
    [("pt", "pytorch_model.bin", torch.load), ("safetensors", "model.safetensors", load_file)],
)
def test_shards_match_their_index(cli, to, stem, load):
    one = case("zero-stage3-frozen-tied")
    cli("convert", one.source, "out", "--to", to, "--max-shard-size", "9KB")
    weight_map = json.loads(Path(f"out/{stem}.index.json").read_text())["weight_map"]
    shards = {name: load(f"out/{name}") for name in set(weight_map.values())}
    assert len(shards) > 2
    assert (
        described({key: shards[name][key] for key, name in weight_map.items()})
        == one.models["model"]["weights"]
    )


@pytest.mark.parametrize(
    ("command", "name"),
    [("convert", "zero-hf-trainer"), ("extract-policy", "rllib-old-filter-2.10")],
)
def test_the_same_input_gives_the_same_bytes_wherever_it_is(cli, copy_of, tmp_path, command, name):
    cli(command, copy_of(name, "here"), "first")
    cli(command, shutil.copytree("here", tmp_path / "over/there"), "second")
    assert contents("first") == contents("second")
    assert not any(str(tmp_path).encode() in data for data in contents("first").values())


def test_a_model_that_transformers_doesnt_know_gets_its_facts_and_a_card(cli):
    cli("convert", case("rllib-old-filter-2.10").source, "out")
    config = json.loads(Path("out/config.json").read_text())
    assert (config["algorithm"], config["action_space"]) == ("PPO", "Box(-2, 2, (1,), float32)")
    _, front, card = Path("out/README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front) == {
        "library_name": "safetensors",
        "tags": ["ckptconv", "rllib-old"],
    }
    namespace = {}
    exec(card.split("```python")[1].split("```")[0].replace('"."', '"out"'), namespace)
    assert (
        described(namespace["state_dict"])
        == case("rllib-old-filter-2.10").models["default_policy"]["weights"]
    )


def test_text_from_a_checkpoint_stays_text_in_the_card(cli):
    tag = zero.write("run", zero.random_weights((2, 2)))
    tag.rename("run/x`<script>|\n---\nlicense: 1")
    cli("convert", "run", "out")
    card = Path("out/README.md").read_text()
    assert "script" in card and "<" not in card and "\nlicense" not in card
