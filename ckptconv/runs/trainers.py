"""The output folders of DeepSpeed, transformers' Trainer, OpenRLHF and verl."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from ckptconv.core.model import Checkpoint
from ckptconv.errors import CkptconvError, IncompleteError
from ckptconv.formats.text import read_json, read_log
from ckptconv.hf.trainer_state import trainer_state, trainer_step
from ckptconv.readers import detect, huggingface
from ckptconv.readers.deepspeed import reader as deepspeed
from ckptconv.readers.rlhf import OPENRLHF_FOLDERS
from ckptconv.runs.run import Curve, Run, Saved, Trial, as_metric, read_saved
from ckptconv.storage.tree import Folder

_TRAINER = re.compile(r"checkpoint-[0-9]{1,18}")
_VERL = re.compile(r"global_step_[0-9]{1,18}")
_TAG = re.compile(r"global_step[0-9]{1,18}")
_VERL_LATEST = "latest_checkpointed_iteration.txt"


def find(folder: Folder) -> Run | None:
    for kind in (_openrlhf, _trainer, _deepspeed, _verl):
        if run := kind(folder):
            return run
    return None


def number_in(name: str) -> int | None:
    match = re.search(r"([0-9]{1,18})(_universal)?$", name)
    return int(match[1]) if match else None


def _latest(folder: Folder, *names: str) -> str | None:
    """It may be in the middle of being rewritten."""
    file = folder.first(*names)
    try:
        return read_log(file).strip()[:300] or None if file else None
    except CkptconvError:
        return None


def tags_in(folder: Folder) -> dict[str, Folder]:
    found = {
        n: f
        for n, f in folder.folders.items()
        if deepspeed.find(f) or (_TAG.fullmatch(n) and not f.files)
    }
    return dict(sorted(found.items(), key=lambda item: number_in(item[0]) or 0))


def _read(folder: Folder) -> Checkpoint:
    if not any(folder.walk()):
        raise IncompleteError(f"{folder.label} is empty. Wait until the save has finished.")
    return detect.read(folder)


def _tag_step(tag: Folder) -> int | None:
    if _TAG.match(tag.name):
        return number_in(tag.name)
    try:
        return next(iter(deepspeed.read(tag).models.values()))().step
    except CkptconvError:
        return None


def _with_latest(run: Run, latest: str | None) -> Run:
    (trial,) = run.trials
    trial.default = next((saved for saved in trial.saved if saved.name == latest), None)
    if trial.default:
        trial.default.is_marked_done = True
    elif latest:
        run.warnings.append(
            f"the `latest` of {run.folder.label} names {latest}, which is not there."
        )
    return run


def _deepspeed(folder: Folder) -> Run | None:
    tags = tags_in(folder)
    if not tags or deepspeed.find(folder):
        return None
    if huggingface.find(folder) and not any(tag.files for tag in tags.values()):
        return None
    saved = [
        Saved(name, [tag], partial(_read, tag), partial(_tag_step, tag), partial(_tag_metric, tag))
        for name, tag in tags.items()
    ]
    trial = Trial("", folder, saved, *_history(folder))
    return _with_latest(
        Run("deepspeed", folder, [trial]), _latest(folder, "latest", "latest_universal")
    )


def _tag_metric(tag: Folder, metric: str) -> float | None:
    """OpenRLHF's metric.json, or else that of the Trainer checkpoint around the tag."""
    if file := tag.files.get("metric.json"):
        try:
            recorded = read_json(file)
        except CkptconvError:
            return None
        return (
            as_metric(recorded.get("metric_value"))
            if recorded.get("metric_key") == metric
            else None
        )
    return _logged_value(tag.parent, metric)


def _metric_keys(tags: list[Folder]) -> set[str]:
    keys = set()
    for file in filter(None, (tag.files.get("metric.json") for tag in tags)):
        try:
            keys.add(str(read_json(file).get("metric_key")))
        except CkptconvError:
            continue
    return keys


def _openrlhf(folder: Folder) -> Run | None:
    if "_actor" not in folder.folders:
        return None
    tags = {
        role: tags_in(folder.folders[n])
        for n, role in OPENRLHF_FOLDERS.items()
        if n in folder.folders
    }
    saved = []
    for name, actor in tags["actor"].items():
        parts = {role: found[name] for role, found in tags.items() if name in found}
        entry = Saved(f"_actor/{name}", [*parts.values()], partial(detect.read_roles, parts),
                      partial(number_in, name), partial(_tag_metric, actor))  # fmt: skip
        saved.append(replace(entry, awaits=f"_critic/{name}") if len(parts) < len(tags) else entry)
    trial = Trial("", folder, saved, metric_names=partial(_metric_keys, [*tags["actor"].values()]))
    run = _with_latest(
        Run("openrlhf", folder, [trial]), _latest(folder.folders["_actor"], "latest")
    )
    if trial.default and "critic" in tags:
        trial.default.is_marked_done = (
            _latest(folder.folders["_critic"], "latest") == trial.default.name
        )
    return run


def _verl(folder: Folder) -> Run | None:
    steps = {name: inner for name, inner in folder.folders.items() if _VERL.fullmatch(name)}
    if not steps:
        return None
    latest = _latest(folder, _VERL_LATEST)
    done = number_in(latest or "") or 0
    has_marker = latest or all(
        "actor" in inner.folders or not inner.files for inner in steps.values()
    )
    saved = [
        Saved(name, [inner], partial(_read, inner), partial(number_in, name),
              awaits=_VERL_LATEST if has_marker and (number_in(name) or 0) > done else None)
        for name, inner in steps.items()
    ]  # fmt: skip
    return _with_latest(
        Run("verl", folder, [Trial("", folder, saved)]), latest and f"global_step_{latest}"
    )


def _trainer(folder: Folder) -> Run | None:
    found = {name: inner for name, inner in folder.folders.items() if _TRAINER.fullmatch(name)}
    if not found:
        return None
    saved = [
        Saved(name, [inner], partial(_read_step, inner), partial(number_in, name),
              partial(_logged_value, inner),
              awaits=None if "trainer_state.json" in inner.files else "trainer_state.json")
        for name, inner in found.items()
    ]  # fmt: skip
    logged = [f for f in found.values() if "trainer_state.json" in f.files][-1:]
    newest = max([folder, *logged], key=lambda one: trainer_step(one) or 0)
    trial = Trial("", folder, saved, *_history(newest))
    if final := huggingface.find(folder) and detect.find(folder):
        trial.default = Saved(".", [folder.without_folders()], final, partial(trainer_step, folder),
                              partial(_logged_value, folder))  # fmt: skip
        saved.append(trial.default)
        if (trial.default.step or math.inf) < (saved[-2].step or 0):  # training was resumed
            saved.sort(key=lambda one: one.step or 0)
            trial.default = None
    return Run("trainer", folder, [trial])


def _read_step(folder: Folder) -> Checkpoint:
    """Its ZeRO shards come first: they have the fp32 weights, and TRL's critic."""
    if run := _deepspeed(folder):
        return (run.trials[0].default or run.trials[0].saved[-1]).open()
    return read_saved(folder)


def _rows(folder: Folder) -> list[dict[str, object]]:
    rows = trainer_state(folder).get("log_history")
    return (
        [r for r in rows if isinstance(r, dict) and type(r.get("step")) is int]
        if isinstance(rows, list)
        else []
    )


def _history(folder: Folder) -> tuple[Callable[[str], Curve], Callable[[], set[str]]]:
    rows = cache(partial(_rows, folder))

    def curve(metric: str) -> Curve:
        pairs = ((row["step"], as_metric(row.get(metric))) for row in rows())
        return [
            (step, value) for step, value in pairs if isinstance(step, int) and value is not None
        ]

    return curve, lambda: {k for row in rows() for k, v in row.items() if as_metric(v) is not None}


def _logged_value(folder: Folder, metric: str) -> float | None:
    """Only what was logged at the checkpoint's own step."""
    return dict(_history(folder)[0](metric)).get(trainer_step(folder) or -1)
