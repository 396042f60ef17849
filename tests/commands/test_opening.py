import gc
import json
import os
import shutil
import time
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
    ("key", "error", "reason"),
    [
        (2, IndexError, "out of range"),
        ((0, 0, 0), IndexError, "too many"),
        ([0], TypeError, "takes integers"),
        (True, TypeError, "takes integers"),
        (None, TypeError, "takes integers"),
    ],
)
def test_a_bad_subscript_raises_as_it_does_in_python(key, error, reason):
    torch.save({"w": torch.ones(2, 3)}, "in.pt")
    with pytest.raises(error, match=reason):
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


def test_pythons_float_is_float64():
    torch.save({"w": torch.ones(1)}, "in.pt")
    assert ckptconv.load_state_dict("in.pt", dtype=float)["w"].dtype == torch.float64


@pytest.mark.parametrize("test", [bool, lambda t: t == 0, lambda t: t != 0, lambda t: 0 in t])
def test_an_unread_tensor_answers_no_question_about_its_values(test):
    torch.save({"w": torch.zeros(1)}, "in.pt")
    with pytest.raises(TypeError, match="Read it with numpy"):
        test(ckptconv.open("in.pt").models["model"]["w"])


def test_rows_are_verified_and_damage_is_remembered():
    torch.save({"w": torch.ones(1000, 1000)}, "in.pt")
    with open("in.pt", "r+b") as file:
        file.seek(2_000_000)
        file.write(b"\x11")
    tensor = ckptconv.open("in.pt").models["model"]["w"]
    for row in (next(iter(tensor)), tensor[0]):
        with pytest.raises(ckptconv.DamagedError, match="CRC-32"):
            row.numpy()


def test_a_file_that_is_replaced_by_one_of_the_same_size_and_time_is_noticed():
    def save(value):
        save_file({"w": torch.full((2,), value)}, "new.safetensors")
        os.utime("new.safetensors", (0, 0))
        os.replace("new.safetensors", "in.safetensors")

    save(1.0)
    tensor = ckptconv.open("in.safetensors").models["model"]["w"]
    time.sleep(0.02)  # the clock of file times is coarse
    os.link("in.safetensors", "backup")
    assert tensor.numpy().tolist() == [1, 1]
    save(2.0)
    with pytest.raises(ckptconv.IncompleteError, match="changed"):
        tensor.numpy()
