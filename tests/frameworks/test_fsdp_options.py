"""DCP's other ways to save, and tensors that several ranks hold."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ckptconv
from ckptconv.frameworks import detect
from ckptconv.storage.session import ReadSession
from tests.support import layouts
from tests.support.environments import RECIPES, offline

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SHARD = "shard-0000{}-model-00001-of-00001.safetensors"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """What four live ranks wrote."""
    folder = tmp_path_factory.mktemp("meshes")
    offline(sys.executable, RECIPES / "mesh_cases.py", folder)
    return folder


@pytest.mark.parametrize(
    "name", ["dcp-no-collectives", "dcp-safetensors", "transformers-distributed"]
)
def test_any_file_of_a_save_gives_the_live_weights(cli, name):
    folder = layouts.copy(name)
    for source in (folder, *folder.iterdir()):
        report = cli("convert", source, "out.safetensors", "--force", "--json").json
        assert report["warnings"] == []
        layouts.assert_holds("out.safetensors", layouts.live_weights(name))


@pytest.mark.parametrize(
    "name",
    [
        "dtensor-hybrid",
        "dtensor-sub-mesh",
        "dtensor-stages",
        "dtensor-some-ranks",
        "dcp-alone-hybrid",
        "dcp-alone-plain",
        "dcp-safetensors",
        "dcp-alone-safetensors",
        "hf-grid",
        "hf-hybrid",
    ],
)
def test_four_ranks_are_joined(cli, saves, name):
    is_in_doubt = name.startswith("hf-")  # those record no shapes, and these have no config
    result = cli("convert", saves / name, "out.safetensors", exits=2 if is_in_doubt else 0)
    if is_in_doubt:
        cli(*result.suggestion("ranks=", **{"=N": "=4"}))
    layouts.assert_holds("out.safetensors", load_file(saves / "expected.safetensors"))


@pytest.mark.parametrize(
    "name",
    ["dtensor-experts", "dtensor-uneven-experts", "dtensor-plain-experts", "dcp-alone-experts"],
)
def test_each_ranks_own_experts_are_not_taken_for_replicas(cli, saves, name):
    said = cli("convert", saves / name, "out.safetensors", exits=3).err
    assert "b.weight is different from rank to rank" in said
    cli("convert", saves / name, "out.safetensors", "--exclude", "b.weight")


def test_inspect_warns_of_experts_on_sub_meshes(cli):
    assert "from rank to rank" in cli("inspect", layouts.copy("dtensor-expert-parallel")).err


def test_copies_are_compared_to_their_last_value_but_batch_statistics_are_not(cli, tmp_path):
    for rank in range(2):
        state = {"bn.running_mean": torch.full((3,), float(rank)), "late": torch.zeros(500)}
        state["late"][-1] = rank
        torch.save(state, f"model_world_size_2_rank_{rank}.pt")
    source = "model_world_size_2_rank_0.pt"
    assert "late is different" in cli("convert", source, "out.safetensors", exits=3).err
    cli("convert", source, "out.safetensors", "--exclude", "late")
    layouts.assert_holds("out.safetensors", {"bn.running_mean": torch.zeros(3)})


@pytest.mark.parametrize("lost", ["__0*", "__1*", "__1.metadata", "__1_0.distcp"])
def test_a_save_without_collectives_misses_a_rank(cli, lost):
    for path in layouts.copy("dcp-no-collectives").glob(lost):
        path.unlink()
    assert "every node" in cli("convert", "in", "out.pt", exits=5).err


def test_chunks_can_be_sent_to_another_process(saves):
    with ReadSession() as session:
        model = detect.read(session.locate(saves / "dcp-alone-safetensors")).load("model")
        tensor = model.tensors["a.weight"]
        assert tensor.load() == pickle.loads(pickle.dumps(tensor)).load()


def test_a_rare_dtype_costs_only_its_own_tensor(cli):
    plain = {"a.weight": torch.randn(2, 3)}
    rare = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    dcp.save(plain | {"b.weight": rare}, checkpoint_id="in", no_dist=True)
    assert ckptconv.inspect("in").models["model"].tensors["b.weight"].dtype == "float4_e2m1fn_x2"
    assert "b.weight" in cli("convert", "in", "out.safetensors", exits=3).err
    cli("convert", "in", "out.safetensors", "--exclude", "b.weight")
    layouts.assert_holds("out.safetensors", plain)


def test_distributed_shards_become_a_folder_that_transformers_loads(cli):
    cli("convert", layouts.copy("transformers-distributed"), "out")
    _, problems = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(problems.values())
    assert "DCP" not in json.dumps(safe_open("out/model.safetensors", "pt").metadata())


@pytest.mark.parametrize("rank", [1, 2])
def test_a_missing_distributed_shard_is_noticed(cli, rank):
    (layouts.copy("transformers-distributed") / SHARD.format(rank)).unlink()
    assert "every node" in cli("convert", "in", "out.pt", exits=5).err


def test_without_a_config_the_number_of_ranks_is_in_doubt(cli):
    Path("base").mkdir()
    (layouts.copy("transformers-distributed") / "config.json").rename("base/config.json")
    refused = cli("convert", "in", "out.safetensors", exits=2)
    stating = refused.suggestion("ranks=", **{"=N": "=2"})
    checking = refused.suggestion("--base", BASE="base")
    for arguments in (stating, checking):
        cli(*arguments, "--force")
        layouts.assert_holds("out.safetensors", layouts.live_weights("transformers-distributed"))

    Path("in", SHARD.format(2)).unlink()
    assert "--set ranks=2 doesn't agree" in cli(*stating, "--force", exits=2).err
    said = cli(*checking, "--force", exits=2).err
    assert "don't match the config" in said and "BASE" not in said


def test_a_save_without_collectives_is_in_doubt_unless_its_ranks_are_peers(cli):
    weights = {"a.weight": torch.randn(2, 3)}
    dcp.save(weights, checkpoint_id="in", no_dist=True)
    for index in Path("in").glob("*.metadata"):
        index.rename("in/__0.metadata")  # as the first stage of a pipeline leaves it
    refused = cli("convert", "in", "out.safetensors", exits=2)
    cli(*refused.suggestion("ranks=", **{"=N": "=1"}))
    layouts.assert_holds("out.safetensors", weights)


def test_the_unread_files_of_a_save_below_the_source_are_training_state(cli):
    writer = dcp.FileSystemWriter("output/epoch_0", single_file_per_rank=False)
    state = {"model": {"a.weight": torch.randn(2, 3)}, "epochs_run": 1}
    dcp.save(state, storage_writer=writer, no_dist=True)
    cli("convert", "output", "out.safetensors", "--strict")
    layouts.assert_holds("out.safetensors", state["model"])


def test_shards_beside_their_consolidated_model_are_another_copy(cli):
    live = layouts.LAYOUTS / "transformers-distributed" / "expected.safetensors"
    shutil.copy(live, layouts.copy("transformers-distributed") / "model.safetensors")
    report = cli("convert", "in", "out.safetensors", "--json").json
    assert (report["format"], report["warnings"]) == ("huggingface", [])
