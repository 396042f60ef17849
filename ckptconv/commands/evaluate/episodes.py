"""`evaluate --env`: runs a policy in a Gymnasium environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckptconv import extras
from ckptconv.core.spaces import Space
from ckptconv.engine.progress import Progress
from ckptconv.errors import CkptconvError, UsageError
from ckptconv.pipeline.policies.loading import Actor
from ckptconv.warning_kinds import Warn, WarningText

_MAX_STEPS = 100_000  # per episode, if the environment sets no limit
_BOX = re.compile(r"Box\(.*?, (?P<shape>\([0-9, ]*\)), \w+\)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ID_ADVICE = "--env takes a registered id, or MODULE:ID where importing MODULE registers it."
_CODE_ADVICE = "Run it without ckptconv to get a traceback."


@dataclass
class Episodes:
    """The return and the length of each episode."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    warnings: list[WarningText] = field(default_factory=list)


def play(actor: Actor, env_id: str, count: int, seed: int, progress: Progress | None) -> Episodes:
    """Run `count` episodes. Episode i uses the seed `seed + i`, so each can be reproduced alone."""
    gymnasium = extras.require("gymnasium", "evaluate", "--env")
    episodes = Episodes()
    with _wrap_env_errors(env_id, _ID_ADVICE):
        env = gymnasium.make(env_id)
    with _wrap_env_errors(env_id, _CODE_ADVICE), closing(env):
        episodes.warnings += _compare_action_spaces(actor, env, env_id)
        episodes.warnings += _compare_discrete_observations(actor, env, env_id)
        for number in range(count):
            if progress:
                progress(number, count)
            _play_episode(actor, env, seed + number, episodes)
    if progress:
        progress(count, count)
    return episodes


@contextmanager
def _wrap_env_errors(env_id: str, advice: str) -> Iterator[None]:
    """Turn whatever an environment raises into `UsageError`. It is the user's own code."""
    process = os.getpid()
    try:
        yield
    except CkptconvError:
        raise
    except SystemExit as error:
        if os.getpid() != process:  # the environment forked, and its child is done
            raise
        raise make_exit_error(env_id, error.code) from None
    except Exception as error:
        cause = _COLOUR.sub("", " ".join(str(error).split())).rstrip(".")
        raise UsageError(
            f"the environment {env_id} failed with {type(error).__name__}: {cause}. {advice}"
        ) from error


def make_exit_error(env_id: str, status: object) -> UsageError:
    return UsageError(
        f"the environment {env_id} ended the program (status {status or 0}) before the evaluation "
        "finished. It should end an episode with `terminated`, and never exit, even in close()."
    )


def _compare_action_spaces(actor: Actor, env: Any, env_id: str) -> list[WarningText]:
    """Return a warning if the action spaces differ only in bounds. Raise if they differ more."""
    policy_space = actor.program.spec["action_space"]
    env_space = str(_from_gymnasium_space(env.action_space))
    if policy_space == env_space:
        return []
    label = actor.program.label
    difference = f"acts in {policy_space}, and {env_id} takes {env_space}"
    if _strip_bounds(policy_space) != _strip_bounds(env_space):
        raise UsageError(f"{label} {difference}. Pass the environment that it was trained in.")
    return [Warn.OTHER_ENVIRONMENT(policy=label, difference=difference)]


def _compare_discrete_observations(actor: Actor, env: Any, env_id: str) -> list[WarningText]:
    """Return a warning if the discrete parts of the observation spaces differ in size.

    The policy itself rejects a wrong shape, but would accept a smaller discrete space.
    """
    env_space = _from_gymnasium_space(env.observation_space)
    sizes = [tuple(leaf.get("sizes", ())) for leaf in actor.program.leaves("observation").values()]
    if sizes == [leaf.sizes for _, leaf in env_space.leaves()]:
        return []
    policy_space = actor.program.spec["observation_space"]
    difference = f"observes {policy_space}, and {env_id} gives {env_space}"
    return [Warn.OTHER_ENVIRONMENT(policy=actor.program.label, difference=difference)]


def _from_gymnasium_space(space: Any) -> Space:
    """Convert a Gymnasium space, in just enough detail to print it like a policy's space."""
    if parts := getattr(space, "spaces", None):
        is_dict = isinstance(parts, dict)
        by_key = parts.items() if is_dict else enumerate(parts)
        children = {key: _from_gymnasium_space(part) for key, part in by_key}
        return Space("Dict" if is_dict else "Tuple", children=children)
    if space.shape is None or np.any(getattr(space, "start", 0)):
        raise UsageError(
            f"the environment has the space {space}, which no extracted policy has. Pass the "
            "environment that the policy was trained in, with the same wrappers."
        )
    if hasattr(space, "low"):
        return Space("Box", space.shape, space.dtype.name, space.low, space.high)
    if hasattr(space, "nvec"):
        return Space("MultiDiscrete", sizes=tuple(space.nvec.ravel().tolist()))
    return Space("MultiBinary", space.shape) if space.shape else Space("Discrete", sizes=(space.n,))


def _strip_bounds(space: str) -> str:
    return _BOX.sub(r"Box\g<shape>", space)


def _play_episode(actor: Actor, env: Any, seed: int, episodes: Episodes) -> None:
    has_step_limit = env.spec is not None and env.spec.max_episode_steps is not None
    obs, _ = env.reset(seed=seed)
    actor.policy.reset()
    rewards: list[float] = []
    is_over = False
    while not is_over:
        action = _act(actor, env, obs, rewards[-1] if rewards else 0.0)
        obs, reward, terminated, truncated, _ = env.step(action)
        rewards.append(float(np.asarray(reward).item()))
        is_over = terminated or truncated
        if not is_over and not has_step_limit and len(rewards) == _MAX_STEPS:
            episodes.warnings.append(Warn.EPISODE_CUT_OFF(steps=_MAX_STEPS))
            break
    episodes.returns.append(sum(rewards))
    episodes.lengths.append(len(rewards))


def _act(actor: Actor, env: Any, obs: Any, reward: float) -> Any:
    mask = env.get_wrapper_attr("action_masks")() if "mask" in actor.program.spec else None
    try:
        return actor.policy.act(obs, reward, mask=mask)
    except ValueError as error:
        raise UsageError(
            f"{actor.program.label} doesn't fit this environment: it {error}. Pass the environment "
            "that it was trained in, with the same wrappers."
        ) from None
