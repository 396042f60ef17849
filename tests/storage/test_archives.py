"""A packed checkpoint gives what the unpacked one does."""

import io
import itertools
import os
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save

import ckptconv
from ckptconv import limits
from ckptconv.formats import zip_archive
from tests.support.cases import assert_plays, case, contents, runtime_of

SHARDED = case("hf-sharded").source


def tar_with(**members):
    """Each value is a file's bytes, or the attributes of another kind of member."""
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        for name, value in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(value, bytes):
                info.size = len(value)
                archive.addfile(info, io.BytesIO(value))
            else:
                info.type, info.linkname = value
                archive.addfile(info)
    return "model.tar.gz"


@pytest.mark.parametrize("packing", ["zip", "tar", "gztar", "xztar", "bztar"])
@pytest.mark.parametrize("name", ["hf-sharded", "zero-stage3-frozen-tied"])
@pytest.mark.parametrize("keeps_its_folder", [False, True])
def test_it_converts_to_the_same_bytes(packing, name, keeps_its_folder):
    folder = case(name).source
    inside = (folder.parent, folder.name) if keeps_its_folder else (folder, ".")
    archive = shutil.make_archive("model", packing, *inside)
    ckptconv.convert(archive, "packed", to="pt")
    ckptconv.convert(folder, "unpacked", to="pt")
    assert contents("packed") == contents("unpacked")


def test_sagemakers_folder_and_an_archive_as_the_base(cli):
    shutil.make_archive("output/model", "gztar", SHARDED)
    cli("diff", "output", SHARDED)
    cli("convert", SHARDED, "out", "--base", "output/model.tar.gz")
    assert "is the input" in cli("convert", "output", "output", "--force", exits=2).err


def test_a_zip_from_windows_and_one_that_was_unpacked_wrongly(cli):
    one = case("rllib-old-dqn-2.10")
    Path("wrong").mkdir()
    with zipfile.ZipFile("model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents(one.source).items():
            archive.writestr(name.replace("/", "\\"), data)
            Path("wrong", name.replace("/", "\\")).write_bytes(data)
    cli("extract-policy", "model.zip", "policy")
    assert_plays(runtime_of("policy").load(), one.models["default_policy"]["episodes"])
    assert "backslashes" in cli("inspect", "wrong", exits=3).err


@pytest.mark.parametrize("name", ["model.pth.tar", "model.zip"])
def test_a_file_of_torchs_with_an_archives_name_is_not_one(name):
    torch.save({"w": torch.ones(2)}, name)
    assert list(ckptconv.inspect(name).models["model"].tensors) == ["w"]


def test_a_link_inside_is_followed_and_none_leads_out(cli):
    ckptconv.convert(SHARDED, "weights.safetensors")
    weights = Path("weights.safetensors").read_bytes()
    inner_link = {"blobs/1": weights, "model.safetensors": (tarfile.SYMTYPE, "blobs/1")}
    cli("diff", tar_with(**inner_link), SHARDED)
    outer_link = {"model.safetensors": (tarfile.SYMTYPE, os.path.abspath("weights.safetensors"))}
    assert "outside" in cli("inspect", tar_with(**outer_link), exits=3).err
    assert "outside" in cli("inspect", tar_with(**{"../model.safetensors": weights}), exits=4).err
    assert not Path("../model.safetensors").exists()


@pytest.mark.parametrize("packing", ["zip", "tar", "gztar"])
def test_a_cut_off_archive_is_named(cli, packing):
    archive = Path(shutil.make_archive("model", packing, SHARDED))
    os.truncate(archive, archive.stat().st_size // 2048 * 1024)
    assert archive.name in cli("convert", archive, "out.pt", exits=4).err


def test_a_changed_byte_in_a_zip_is_found(cli):
    weights = contents(case("hf-tied").source)["model.safetensors"]
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.writestr("model.safetensors", weights)
    data = bytearray(Path("model.zip").read_bytes())
    data[len(weights) - 9] ^= 1
    Path("model.zip").write_bytes(data)
    assert "CRC-32" in cli("convert", "model.zip", "out.pt", exits=4).err


def test_past_the_limit_on_inflated_size(cli, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE", 1 << 20)
    bomb = tar_with(**{"model.safetensors": bytes(8 << 20)})
    assert "past a limit" in cli("inspect", bomb, exits=3).err


def test_a_linked_save_that_the_archive_lacks_is_refused(cli):
    weights = contents(case("hf-tied").source)["model.safetensors"]
    members = {"checkpoint-1/model.safetensors": weights, "data": (tarfile.SYMTYPE, "/mnt/data")}
    cli("inspect", tar_with(**members))
    for name in ("checkpoint-9", "critic", "merged", "PPO_1_lr=0.01_2026-01-01"):
        error = cli(
            "inspect", tar_with(**members, **{name: (tarfile.SYMTYPE, "../x")}), exits=3
        ).err
        assert name in error and "--dereference" in error


def test_links_that_loop_or_multiply_end_quickly(cli):
    weights = contents(case("hf-tied").source)["model.safetensors"]
    loops = {"here": ".", "a.txt": "b.txt", "b.txt": "a.txt"}
    links = {name: (tarfile.SYMTYPE, target) for name, target in loops.items()}
    cli("inspect", tar_with(**{"model.safetensors": weights}, **links))
    for level, name in itertools.product(range(8), "abcdefghij"):
        links[f"{'x' * (level + 1)}/{name}"] = (tarfile.SYMTYPE, f"../{'x' * (level + 2)}")
    archive = tar_with(**{"model.safetensors": weights}, **links)
    assert "past a limit" in cli("inspect", archive, exits=3).err


def test_a_changed_name_in_a_zips_directory_is_found(cli):
    data = bytearray(Path(shutil.make_archive("model", "zip", SHARDED)).read_bytes())
    data[data.rindex(b"generation_config")] ^= 1
    Path("model.zip").write_bytes(data)
    assert "directory" in cli("convert", "model.zip", "out", exits=4).err


def test_members_are_inflated_once_and_into_one_file(monkeypatch):
    with zipfile.ZipFile("model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("model.safetensors", "other/model.safetensors"):
            archive.writestr(name, save({f"w{n}": torch.rand(500) for n in range(100)}))
    inflate, files = Mock(wraps=zip_archive._inflate), Mock(wraps=tempfile.TemporaryFile)
    monkeypatch.setattr(zip_archive, "_inflate", inflate)
    monkeypatch.setattr(tempfile, "TemporaryFile", files)
    ckptconv.convert("model.zip", "out.pt")
    assert (
        inflate.call_count <= 4 and files.call_count == 1
    )  # for its CRC, and then for its tensors


def test_ray_is_not_made_to_unpack_it_again(cli):
    archive = shutil.make_archive("model", "gztar", SHARDED)
    assert "--ray" in cli("convert", archive, "out", "--ray", "127.0.0.1:1").err


@pytest.mark.parametrize("packing", ["zip", "tar"])
def test_an_empty_save_is_named_as_in_a_folder(cli, packing):
    shutil.copytree(SHARDED, "run/checkpoint-1")
    Path("run/checkpoint-1/trainer_state.json").write_text('{"global_step": 1}')
    Path("run/checkpoint-9").mkdir()
    assert "checkpoint-9" in cli("convert", shutil.make_archive("run", packing, "run"), "out").err


def test_an_absolute_link_is_followed_in_an_archive_of_whole_paths(cli):
    weights = contents(case("hf-tied").source)["model.safetensors"]
    members = {"a/.git/1": weights, "a/model.safetensors": (tarfile.SYMTYPE, "/a/.git/1")}
    Path("model.safetensors").write_bytes(weights)
    cli("diff", tar_with(**members), "model.safetensors")


def test_a_tar_whose_last_members_became_zeros_is_damaged(cli):
    with tarfile.open("run.tar", "w") as archive:
        for step in (1, 2):
            torch.save({"w": torch.full((10_000,), step)}, f"model_{step}.pt")
            archive.add(f"model_{step}.pt")
    with tarfile.open("run.tar") as archive:
        start = archive.getmember("model_2.pt").offset
    whole = Path("run.tar").read_bytes()
    Path("run.tar").write_bytes(whole[:start].ljust(len(whole), b"\0"))
    assert "interrupted download" in cli("convert", "run.tar", "out.pt", exits=4).err
    Path("run.tar").write_bytes(whole[:start].ljust(1 << 20, b"\0"))  # as `tar -b 2048` pads it
    cli("convert", "run.tar", "out.pt")


def test_archives_in_a_row_are_refused(cli):
    Path("two.tgz").write_bytes(
        Path(shutil.make_archive("model", "gztar", SHARDED)).read_bytes() * 2
    )
    assert "--ignore-zeros" in cli("inspect", "two.tgz", exits=3).err
