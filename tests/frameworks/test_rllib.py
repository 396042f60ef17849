import json
import shutil

import pytest

import ckptconv
from tests.support.cases import assert_plays, case, runtime_of
from tests.support.editors import RESAVED

FILTERED = "rllib-new-ppo-pendulum-filter-2.42"
MODULE = "learner_group/learner/rl_module/default_policy"


def plays(source, name):
    ckptconv.extract_policy(source, "policy", force=True)
    assert_plays(runtime_of("policy").load(), next(iter(case(name).models.values()))["episodes"])


@pytest.mark.parametrize(
    "level",
    ["rllib_checkpoint.json", "learner_group", "env_runner", MODULE, f"{MODULE}/module_state.pkl"],
)
def test_the_filter_is_found_from_any_level(level):
    plays(case(FILTERED).source / level, FILTERED)


def test_a_moved_run_with_a_windows_path_in_it(copy_of):
    record = copy_of("rllib-old-filter-2.10") / "rllib_checkpoint.json"
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"state_file": "C:\\gone\\algorithm_state.pkl"})
    )
    plays("input", "rllib-old-filter-2.10")


@pytest.mark.parametrize("way", RESAVED)
def test_its_json_saved_in_other_ways(copy_of, way):
    for path in copy_of(FILTERED).rglob("*.json"):
        path.write_bytes(RESAVED[way](path.read_text()))
    assert ckptconv.inspect("input").producer == "Ray 2.42.1"


@pytest.mark.parametrize(
    ("lost", "code", "cause"),
    [
        ("env_runner", 3, "their state are not in the checkpoint"),
        ("env_runner/env_to_module_connector", 3, "their state are not in the checkpoint"),
        ("env_runner/env_to_module_connector/MeanStdFilter", 5, "lacks its statistics"),
    ],
)
def test_a_lost_filter_never_gives_another_policy(cli, copy_of, lost, code, cause):
    shutil.rmtree(copy_of(FILTERED) / lost)
    assert cause in cli("extract-policy", "input", "policy", exits=code).err
    assert not cli("inspect", "input", "--json").json["models"]["default_policy"]["policy"][
        "extractable"
    ]
    cli("convert", "input", "weights.pt")


def test_a_lone_policy_folder_without_its_statistics_is_refused(cli):
    shutil.copytree(
        case("rllib-old-no-connectors-2.10").source / "policies/default_policy", "alone"
    )
    assert "algorithm_state.pkl" in cli("extract-policy", "alone", "policy", exits=5).err
