import gc
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from safetensors.torch import save_file

import ckptconv
from tests.support import models
from tests.support.cases import case, described


def test_open_gives_lazy_tensors():
    one = case("rlhf-openrlhf-ppo")
    checkpoint = ckptconv.open(one.source)
    critic, answer = checkpoint.models["critic"], one.models["critic"]["weights"]
    assert (checkpoint.format, critic.step, critic["value_head.weight"].shape) == (
        "openrlhf",
        2,
        (1, 21),
    )
    assert described({name: tensor.torch() for name, tensor in critic.items()}) == answer
    assert (
        described({name: torch.from_numpy(tensor.numpy()) for name, tensor in critic.items()})
        == answer
    )


def test_load_state_dict_fills_the_class_that_was_saved(capsys):
    one = case("zero-stage3-frozen-tied")
    model = models.transformers.AutoModelForCausalLM.from_config(
        models.transformers.AutoConfig.from_pretrained(one.base)
    ).float()
    capsys.readouterr()
    model.load_state_dict(ckptconv.load_state_dict(one.source))
    models.assert_probe(model.eval(), one.models["model"]["probe"])
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ckptconv.UsageError, match="actor, critic"):
        ckptconv.load_state_dict(case("rlhf-openrlhf-ppo").source)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
def test_no_file_stays_open_after_a_call_even_without_the_cycle_collector():
    source = case("zero-stage3-frozen-tied").source
    gc.collect()
    gc.disable()
    try:
        before = open_descriptors()
        ckptconv.convert(source, "a.pt")
        ckptconv.inspect(source, check=True)
        ckptconv.diff(source, "a.pt")
        model = ckptconv.open(source).models["model"]
        next(iter(model.values())).numpy()
        with pytest.raises(ckptconv.UsageError, match="exists"):
            ckptconv.convert(source, "a.pt")
        assert open_descriptors() == before
    finally:
        gc.enable()


def test_reading_tensors_one_by_one_verifies_a_files_checksum_once(bytes_read):
    torch.save({f"layer{index}.w": torch.ones(10_000) for index in range(20)}, "in.pt")
    ckptconv.convert("in.pt", "in.safetensors")
    bytes_read.clear()
    for tensor in ckptconv.open("in.safetensors").models["model"].values():
        assert tensor.numpy().sum() == 10_000
    assert sum(bytes_read) < 2.1 * os.path.getsize("in.safetensors")


@pytest.fixture
def bytes_read(monkeypatch):
    amounts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: amounts.append(real(*given)) or amounts[-1])
    return amounts


def test_a_slice_is_what_torch_gives():
    whole = torch.arange(4 * 5 * 6.0).reshape(4, 5, 6)
    saved = {"plain": whole, "permuted": whole.permute(2, 0, 1), "scalar": torch.tensor(3.0)}
    torch.save(saved | {"half": whole.bfloat16()}, "in.pt")
    model = ckptconv.open("in.pt").models["model"]

    @given(st.sampled_from(list(model)), st.data())
    def check(name, data):
        lazy, wanted = model[name], saved.get(name, whole).numpy()
        for _ in range(2):
            key = data.draw(basic_indices(wanted.shape))
            parts = key if isinstance(key, tuple) else [key]
            if any(isinstance(part, slice) and (part.step or 1) < 0 for part in parts):
                with pytest.raises(ValueError, match="step must be positive"):
                    lazy[key]
                return
            lazy, wanted = lazy[key], np.asarray(wanted[key])
            np.testing.assert_array_equal(np.asarray(lazy), wanted, strict=True)
            assert lazy.nbytes == lazy.torch().nbytes

    check()


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (2, IndexError),
        ((0, 0, 0), IndexError),
        ([0], TypeError),
        (True, TypeError),
        (None, TypeError),
    ],
)
def test_a_bad_subscript_raises_as_it_does_in_python(key, error):
    torch.save({"w": torch.ones(2, 3)}, "in.pt")
    with pytest.raises(error):
        ckptconv.open("in.pt").models["model"]["w"][key]


@pytest.mark.parametrize("name", ["in.pt", "in.safetensors", "ours.safetensors"])
def test_a_slice_does_not_read_the_rest(name, bytes_read):
    weights = {"w": torch.randn(100, 20_000)}
    torch.save(weights, "in.pt")
    save_file(weights, "in.safetensors")
    ckptconv.convert("in.pt", "ours.safetensors")
    tensor = ckptconv.open(name).models["model"]["w"]
    bytes_read.clear()
    assert torch.equal(tensor[7:9].torch(), weights["w"][7:9])
    assert torch.equal(tensor[:, 5].torch(), weights["w"][:, 5])
    assert sum(bytes_read) < 0.03 * tensor.nbytes


def test_a_slice_of_a_small_tensor_is_verified():
    torch.save({"w": torch.ones(100, 100)}, "in.pt")
    one, two = (np.float32(number).tobytes() for number in (1, 2))
    Path("in.pt").write_bytes(Path("in.pt").read_bytes().replace(one * 2, one + two, 1))
    with pytest.raises(ckptconv.DamagedError, match="CRC-32"):
        ckptconv.open("in.pt").models["model"]["w"][0].numpy()


def test_a_with_block_deletes_the_unpacked_copy():
    archive = shutil.make_archive("model", "gztar", case("hf-tied").source)
    before = open_descriptors()
    with ckptconv.open(archive) as checkpoint:
        tensor = next(iter(checkpoint.models["model"].values()))
        assert np.asarray(tensor, np.float64).dtype == np.float64
    assert open_descriptors() == before
    with pytest.raises(ckptconv.UsageError, match="is closed"):
        tensor.numpy()


def test_a_model_gives_its_config():
    source = case("hf-tied").source
    config = json.loads((source / "config.json").read_text())
    assert ckptconv.open(source).models["model"].config == config
    torch.save({"w": torch.ones(1)}, "in.pt")
    assert ckptconv.open("in.pt").models["model"].config is None


@pytest.mark.parametrize("dtype", ["f16", "FP16", "half", "torch.half", np.float16, torch.float16])
def test_a_dtype_has_its_usual_spellings(dtype):
    torch.save({"w": torch.ones(1)}, "in.pt")
    assert ckptconv.load_state_dict("in.pt", dtype=dtype)["w"].dtype == torch.float16
