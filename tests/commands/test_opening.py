import gc
import os

import pytest
import torch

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
        with pytest.raises(ckptconv.UsageError):
            ckptconv.convert(source, "a.pt")
        assert open_descriptors() == before
    finally:
        gc.enable()


def test_reading_tensors_one_by_one_verifies_a_files_checksum_once(monkeypatch):
    torch.save({f"layer{index}.w": torch.ones(10_000) for index in range(20)}, "in.pt")
    ckptconv.convert("in.pt", "in.safetensors")
    amounts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: amounts.append(real(*given)) or amounts[-1])
    for tensor in ckptconv.open("in.safetensors").models["model"].values():
        assert tensor.numpy().sum() == 10_000
    assert sum(amounts) < 2.1 * os.path.getsize("in.safetensors")
