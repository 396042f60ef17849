import os
import pty
import subprocess
import sys

import pytest
import torch

import ckptconv
from tests.support import zero
from tests.support.cases import case

COMMANDS = ["inspect", "convert", "extract-policy", "diff", "watch", "push", "zero-to-fp32"]


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    settings = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {
        "TERM": "xterm",
        **environment,
    }
    with subprocess.Popen(
        [sys.executable, "-m", "ckptconv", *map(str, arguments)],
        stdout=theirs,
        stderr=theirs,
        env=settings,
    ):
        os.close(theirs)
        shown = b""
        try:
            while data := os.read(ours, 4096):
                shown += data
        except OSError:
            pass
    os.close(ours)
    return shown.decode()


def test_names_from_a_checkpoint_stay_text(cli):
    name = "a\x1b[2J[bold]\u202e\nerror: b.w"
    torch.save({name: torch.tensor(torch.nan), "c.w": torch.ones(1)}, "in.pt")
    shown = on_a_terminal("inspect", "in.pt", "--tensors", "--check", NO_COLOR="1")
    assert shown.count(r"a\x1b[2J[bold]\u202e\nerror: b.w") == 2
    assert "\x1b[2J" not in shown and "\nerror" not in shown


def test_progress_and_colour_are_for_terminals_only(cli):
    zero.write("run", zero.random_weights((9, 9)))
    shown = on_a_terminal("convert", "run", "a.pt")
    assert "writing" in shown and "\x1b[32mWrote" in shown
    assert "\x1b" not in on_a_terminal("inspect", "run", NO_COLOR="1")
    assert on_a_terminal("convert", "run", "b.pt", "--quiet") == ""
    piped = cli("convert", "run", "c.pt")
    assert piped.err == "" and piped.out.startswith("Wrote c.pt")


def test_repeated_layers_are_folded(cli):
    shown = cli("inspect", case("hf-sharded").source, "--tensors").out
    assert "{0..1}" in shown and shown.count("q_proj.weight") == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_fits_80_columns(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    shown = cli(command, "--help").out
    assert f"  ckptconv {command} " in shown.partition("Example")[2]
    assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert"],
        ["convert", "a", "b", "--nope"],
        ["nope"],
        ["convert", ".", "m.onnx"],
        ["convert", ".", "m.pt", "--to", "hf"],
        ["convert", ".", "m", "--max-shard-size", "big"],
    ],
    ids=str,
)
def test_a_usage_error_is_one_line_and_one_object(cli, arguments):
    result = cli(*arguments, "--json", exits=2)
    assert result.err == f"error: {result.json['error']}\n" and result.json["exit_code"] == 2


def test_completion_offers_flags_in_bash():
    script = """eval "$(ckptconv --completion bash)"
        COMP_WORDS=(ckptconv convert --mer) COMP_CWORD=2
        _ckptconv_completion ckptconv; echo "${COMPREPLY[@]}" """
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | path).split() == [
        b"--merge-lora"
    ]


def lines_on_a_narrow_terminal(*arguments):
    return on_a_terminal(*arguments, NO_COLOR="1", COLUMNS="50").splitlines()


def test_prose_wraps_at_words_and_paths_stay_whole():
    path = "a folder with spaces/" + "long-" * 12 + "name.pt"
    lines = lines_on_a_narrow_terminal("inspect", path)
    assert f"  {path}" in lines
    assert all(len(line) <= 50 for line in lines if path not in line)
    assert " ".join(lines).split() == f"error: {path} does not exist. Check the path.".split()


def test_a_command_to_copy_is_never_broken(cli):
    source = case("rllib-old-custom-model-2.10").source
    suggested = cli("extract-policy", source, "out", exits=3).err.splitlines()[1]
    assert suggested.startswith("  ckptconv extract-policy")
    assert suggested in lines_on_a_narrow_terminal("extract-policy", source, "out")


def test_a_table_on_a_terminal_splits_no_name_and_no_number(cli):
    arguments = ["inspect", case("hf-tied").source, "--tensors", "--check"]
    lines = on_a_terminal(*arguments, NO_COLOR="1", COLUMNS="80").splitlines()
    table = lines[next(n for n, line in enumerate(lines) if line.startswith("tensor")) :]
    table = table[: table.index("")]
    assert max(map(len, table)) <= 80 and any("└ " in line for line in table)
    words = set(" ".join(table).split())
    for info in cli(*arguments, "--json").json["models"]["model"]["tensors"].values():
        assert f"{info['statistics']['std']:.3g}" in words


def test_a_pipe_gets_whole_names(cli):
    assert "\nmodel.norm.weight " in cli("inspect", case("hf-sharded").source, "--tensors").out


@pytest.mark.parametrize(
    ("flags", "address"),
    [(["--ray"], "auto"), (["--ray", "--quiet"], "auto"), (["--ray", "head:1"], "head:1")],
)
def test_the_address_of_ray_may_be_left_out(cli, monkeypatch, flags, address):
    asked = []

    def refuse(*arguments):
        asked.append(arguments[-1])
        raise ckptconv.OutputError("no cluster")

    monkeypatch.setattr("ckptconv.engine.on_ray.write_all", refuse)
    assert "no cluster" in cli("convert", case("hf-tied").source, "out.pt", *flags, exits=6).err
    assert asked == [address]


def test_verbose_says_why_each_choice_was_made(cli):
    run = case("rlhf-openrlhf-ppo")
    command = ("convert", run.source, "out", "--base", run.base, "--model", "actor", "--force")
    assert cli(*command).err == ""
    said = cli(*command, "--verbose").err
    assert "a training run of the kind openrlhf" in said
    assert "chose _actor/global_step2, the run's latest" in said
    assert "read as deepspeed-zero3, going by its file names" in said
    assert "the class is LlamaForCausalLM, as declared" in said


def test_help_survives_a_narrow_terminal_without_unicode():
    settings = {"COLUMNS": "40", "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "ckptconv", "zero-to-fp32", "--help"]
    assert b"Usage" in subprocess.check_output(command, env=os.environ | settings)
