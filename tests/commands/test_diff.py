import pytest
import torch
from safetensors.torch import save_file

import ckptconv
from tests.support import cases
from tests.support.cases import case

NAN, INF = torch.nan, torch.inf


def compare(a, b, **tolerances):
    torch.save({"x.w": a}, "a.pt")
    save_file({"x.w": b}, "b.safetensors")
    return ckptconv.diff("a.pt", "b.safetensors", **tolerances)


@pytest.mark.parametrize("name", cases.names()[::7])
def test_one_changed_element_is_found(cli, name):
    one = case(name)
    model = one.name_of(next(iter(one.models)))
    state = {
        n: t.clone()
        for n, t in ckptconv.load_state_dict(one.source, model=model, **one.choice).items()
    }
    changed = max(state, key=lambda n: state[n].numel() * state[n].is_floating_point())
    state[changed].view(-1)[-1] += 1
    torch.save(state, "changed.pt")
    flags = [
        word
        for key, value in {"model": model, **one.choice}.items()
        if value
        for word in (f"--{key}", value)
    ]
    (found,) = cli("diff", one.source, "changed.pt", "--json", *flags, exits=1).json["differences"]
    assert (found["name"], found["elements"]) == (changed, 1)


@pytest.mark.parametrize(
    "tolerances", [{}, {"atol": 0.011}, {"rtol": 0.02}, {"atol": 0.005, "rtol": 0.01}], ids=str
)
def test_closeness_is_torchs(tolerances):
    a = torch.randn(700_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    b = a + 0.01 * a.flip(0)
    (found,) = compare(a, b, **tolerances).differences
    assert found.elements == (~torch.isclose(a, b, **{"atol": 0, "rtol": 0} | tolerances)).sum()
    assert (found.max_abs, found.max_rel) == ((a - b).abs().max(), ((a - b) / b).abs().max())


def test_special_values():
    assert compare(torch.tensor([NAN, INF, 0.0]), torch.tensor([-NAN, INF, -0.0])).equal
    for a, b in ((NAN, 1.0), (1.0, INF), (INF, -INF), (2**60, 2**60 + 1)):
        assert not compare(torch.tensor([a]), torch.tensor([b]), atol=0.5).equal


def test_a_dtype_counts_only_when_the_comparison_is_exact():
    a, b = torch.ones(3), torch.ones(3).bfloat16()
    assert [one.kind for one in compare(a, b).differences] == ["dtype"]
    assert compare(a, b, atol=1e-9).equal


def test_the_worst_comes_first(cli):
    torch.save(
        {
            "x.small": torch.ones(2),
            "x.large": torch.ones(2),
            "x.shape": torch.ones(2),
            "x.a": torch.ones(1),
        },
        "a.pt",
    )
    torch.save(
        {"x.small": torch.ones(2) * 2, "x.large": torch.ones(2) * 9, "x.shape": torch.ones(3)},
        "b.pt",
    )
    lines = cli("diff", "a.pt", "b.pt", exits=1).out.splitlines()[2:]
    assert [line.split()[0] for line in lines] == ["x.shape", "x.a", "x.large", "x.small"]


def test_two_sides_with_several_models_are_compared_model_by_model(cli):
    source = case("rllib-old-multiagent-2.0").source
    cli("convert", source, "out")
    cli("diff", source, "out")
    assert "--model" in cli("diff", source, "out/scout", exits=2).err
