"""`evaluate --replay`: checks a policy against steps that were recorded from its framework."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptconv.core.arrays import Array
from ckptconv.core.spaces import Path
from ckptconv.engine.progress import Progress
from ckptconv.errors import UsageError
from ckptconv.formats.text import read_json_value
from ckptconv.pipeline.policies.loading import Actor
from ckptconv.policy.action_tolerance import find_wrong_actions
from ckptconv.policy.program import Json, PolicyProgram
from ckptconv.storage.tree import File, Folder

RecordedStep = dict[str, Any]  # one step
_TOLERANCE = 1e-4  # of an action's scale
_FORMAT_HINT = (
    'It should be JSON like {"episodes": [[{"obs": ..., "action": ...}, ...], ...]}, '
    "as docs/ci.md shows."
)


@dataclass(frozen=True)
class Mismatch:
    """A step at which the action differs from the recorded one. Both indices count from 0."""

    episode: int
    step: int
    action: list[float]
    recorded: list[float]


@dataclass(frozen=True)
class Replay:
    """The result of replaying the recorded steps."""

    steps: int
    wrong_steps: int
    max_abs: float
    first_wrong: Mismatch | None


def read_episodes(file: File | Folder) -> list[list[RecordedStep]]:
    if not isinstance(file, File):
        raise UsageError(f"{file.label} is a folder, and --replay takes a file. {_FORMAT_HINT}")
    content = read_json_value(file)
    episodes = content.get("episodes") if isinstance(content, dict) else content
    if not isinstance(episodes, list) or not all(map(_is_episode, episodes)) or not any(episodes):
        raise UsageError(
            f"{file.label} holds no episodes of observations and actions. {_FORMAT_HINT}"
        )
    return episodes


def _is_episode(steps: object) -> bool:
    if not isinstance(steps, list):
        return False
    return all(isinstance(step, dict) and step.keys() >= {"obs", "action"} for step in steps)


def replay(
    actor: Actor, episodes: list[list[RecordedStep]], label: str, progress: Progress | None
) -> Replay:
    places, pairs = [], []
    for episode, steps in enumerate(episodes):
        actor.policy.reset()
        for number, step in enumerate(steps):
            places.append((episode, number))
            pairs.append(_replay_step(actor, step, f"{label}, episode {episode}, step {number}"))
        if progress:
            progress(episode + 1, len(episodes))
    actual, expected = (np.stack(rows) for rows in zip(*pairs, strict=True))
    wrong = np.flatnonzero(_find_wrong_steps(actor.program, actual, expected))
    firsts = (Mismatch(*places[row], actual[row].tolist(), expected[row].tolist()) for row in wrong)
    return Replay(len(places), len(wrong), float(abs(actual - expected).max()), next(firsts, None))


def _find_wrong_steps(program: PolicyProgram, actual: Array, expected: Array) -> Array:
    """Return whether each row is wrong. Its columns are the flattened arrays of the action."""
    is_wrong = np.zeros(len(actual), bool)
    leaves, start = program.leaves("action"), 0
    for path in _list_paths(program.spec["action"]):
        columns = slice(start, start + program.value(leaves[path]["name"]).size)
        pair = actual[:, columns], expected[:, columns]
        is_wrong |= find_wrong_actions(program, path, *pair, share=_TOLERANCE)
        start = columns.stop
    return is_wrong


def _list_paths(layout: Json, path: Path = ()) -> list[Path]:
    """List the paths of an action's arrays, in the order of `_flatten_action`."""
    if "parts" not in layout:
        return [path]
    parts = layout["parts"]
    if layout["kind"] == "Dict":
        parts = sorted(parts, key=lambda part: str(part[0]))
    return [inner for key, part in parts for inner in _list_paths(part, (*path, key))]


def _replay_step(actor: Actor, step: RecordedStep, location: str) -> tuple[Array, Array]:
    """Return the policy's action for a step and the recorded action, both flattened."""
    spec = actor.program.spec
    for key, is_needed in (("reward", spec["uses_reward"]), ("action_mask", "mask" in spec)):
        if is_needed and step.get(key) is None:
            raise UsageError(f"{location} has no {key}, which this policy takes. Record it too.")
    try:
        mask = step["action_mask"] if "mask" in spec else None
        action = actor.policy.act(step["obs"], step.get("reward") or 0.0, mask=mask)
        actual, expected = _flatten_action(action), _flatten_action(step["action"])
        if actual.shape != expected.shape:
            raise ValueError(f"its action has {expected.size} numbers, and not {actual.size}")
    except (ValueError, TypeError, IndexError, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{location} doesn't fit {actor.program.label}: {error}. Record the environment's own "
            "observations, and the actions that it was given."
        ) from None
    return actual, expected


def _flatten_action(action: Any) -> Array:
    """Flatten an action into one array. A dict's keys are sorted as strings, as JSON has them."""
    if isinstance(action, dict):
        action = [action[key] for key in sorted(action, key=str)]
    if isinstance(action, list | tuple) and action:
        return np.concatenate([_flatten_action(part) for part in action])
    return np.asarray(action, float).ravel()
