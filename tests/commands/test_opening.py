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
