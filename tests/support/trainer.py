"""A run of transformers' Trainer whose every save can be told by its one weight."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file


def write_weights(path, value):
    """The file's time follows its value, since two writes may fall in one tick of the clock."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({"w": np.full(4, value, np.float32)}, path)
    os.utime(path, (0, 1_700_000_000 + value))


def save(step, value=None, loss=1.0, run="run"):
    folder = Path(run, f"checkpoint-{step}")
    write_weights(folder / "model.safetensors", step if value is None else value)
    state = {"global_step": step, "log_history": [{"step": step, "eval_loss": loss}]}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def value_in(folder):
    return int(load_file(Path(folder, "model.safetensors"))["w"][0])


def exported(dst="out"):
    """The value in each export, by its folder."""
    folders = [path for path in sorted(Path(dst).glob("[!.]*")) if path.is_dir()]
    return {folder.name: value_in(folder) for folder in folders}
