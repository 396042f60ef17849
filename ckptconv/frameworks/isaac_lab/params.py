"""The settings that Isaac Lab's scripts save in a run's folder: params/agent.yaml and env.yaml."""

from __future__ import annotations

from typing import Any

from ckptconv.formats.records import get_fields, get_nested
from ckptconv.formats.yaml_files import read_yaml
from ckptconv.storage.tree import File

_MAX_TERMS = 200
_MAX_TEXT = 200  # characters


def find_settings_file(checkpoint: File, *names: str) -> File | None:
    """Find a file in a checkpoint's folder or, for one in nn/ or the like, in the folder above."""
    folders = [checkpoint.parent]
    if checkpoint.parent.name in ("nn", "checkpoints", "exported"):
        folders += checkpoint.parent.ancestors(1)
    paths = [path for name in names for path in (f"params/{name}", name)]
    files = (folder.find_file(path) for folder in folders for path in paths)
    return next(filter(None, files), None)


def read_settings(checkpoint: File, *names: str) -> tuple[str, dict[Any, Any]]:
    """Return the name and the content of the first such file, or an empty config without one."""
    file = find_settings_file(checkpoint, *names)
    return (file.name, get_fields(read_yaml(file, is_typed=True))) if file else ("", {})


def explain_missing_config(checkpoint: File, source: str, *limits: str) -> tuple[str, ...]:
    """Say why no config is used, and which `limits` it would have given. `source` names any."""
    if source:
        return ()
    other = find_settings_file(checkpoint, "agent.yaml")
    sentences = [f"{other.label} is of another network"] if other else []
    if limits:
        flags = " and ".join(f"--set {key}=LIMIT" for key in limits)
        sentences.append(f"If the environment or its wrapper clipped, add {flags}")
    return tuple(sentences)


def describe_export(file: File) -> dict[str, Any]:
    """Describe the robot, with the clipping that an exported file leaves to its user."""
    limit = _read_if_readable(file, "agent.yaml").get("clip_actions")
    return describe_robot(file) | ({"action_limit": _plain(limit)} if limit else {})


def describe_run(checkpoint: File, source: str, groups: Any = None) -> dict[str, Any]:
    """Describe the robot, unless the run's agent.yaml went unused, as being of another network."""
    is_other = not source and find_settings_file(checkpoint, "agent.yaml")
    return {} if is_other else describe_robot(checkpoint, groups)


def describe_robot(checkpoint: File, groups: Any = None) -> dict[str, Any]:
    """Return what env.yaml says that the environment did around the policy, as plain data.

    `groups` are the names of the observation's groups, in the order in which the policy joins them.
    """
    env = _read_if_readable(checkpoint, "env.yaml")
    by_group = get_fields(env.get("observations"))
    if not isinstance(groups, list) or not groups:
        groups = [next((name for name in ("policy", "actor") if name in by_group), "policy")]
    robot = get_nested(env, "scene", "robot") or env.get("robot") or env.get("robot_cfg")
    described = {
        "period": _find_period(env),
        "observations": [term for name in groups for term in _list_terms(str(name), by_group)],
        "actions": _list_actions(env),
        "default_joint_positions": _plain(get_nested(robot, "init_state", "joint_pos")),
    }
    return {key: value for key, value in described.items() if value}


def read_planned_iterations(checkpoint: File) -> int | None:
    """Return how many iterations rsl_rl or rl_games was to train for, if that is recorded."""
    with checkpoint.store.peek():
        agent = _read_if_readable(checkpoint, "agent.yaml")
    planned = agent.get("max_iterations") or get_nested(agent, "params", "config", "max_epochs")
    return planned if isinstance(planned, int) and planned > 0 else None


def _read_if_readable(checkpoint: File, name: str) -> dict[Any, Any]:
    """Read settings that acting doesn't need. If they are damaged, that is only a warning."""
    if file := find_settings_file(checkpoint, name):
        with file.warn_if_unreadable():
            return get_fields(read_yaml(file, is_typed=True))
    return {}


def _find_period(env: dict[Any, Any]) -> float | None:
    step = get_nested(env, "sim", "dt") or get_nested(env, "sim", "mujoco", "timestep")
    decimation = env.get("decimation")
    if type(step) is float and type(decimation) is int and 0 < step < 1e3 and 0 < decimation < 1e6:
        return round(step * decimation, 9)
    return None


def _list_terms(group_name: str, by_group: dict[Any, Any]) -> list[dict[str, Any]]:
    group = get_fields(by_group.get(group_name))
    terms = []
    for name, term in list(get_fields(group.get("terms") or group).items())[:_MAX_TERMS]:
        if isinstance(term, dict) and "func" in term:
            history = group.get("history_length")  # which overrides those of its terms
            described = {
                "name": f"{group_name}.{name}",
                "function": _get_short_name(term["func"]),
                "joints": get_nested(term, "params", "asset_cfg", "joint_names"),
                "modifiers": _list_function_names(term.get("modifiers")),
                "clip": term.get("clip"),
                "scale": term.get("scale"),
                "history": term.get("history_length") if history is None else history,
            }
            terms.append(_plain(described))
    return terms


def _list_actions(env: dict[Any, Any]) -> list[dict[str, Any]]:
    actions = []
    for name, term in list(get_fields(env.get("actions")).items())[:_MAX_TERMS]:
        if isinstance(term, dict):
            uses_default = term.get("use_default_offset") is True
            described = {
                "name": name,
                "class": _get_short_name(term.get("class_type")),
                "joints": term.get("joint_names") or term.get("actuator_names"),
                "in_listed_order": term.get("preserve_order") is True,
                "scale": term.get("scale"),
                "offset": "the joint's default" if uses_default else term.get("offset"),
                "clip": term.get("clip"),
                "open": term.get("open_command_expr"),
                "close": term.get("close_command_expr"),
            }
            actions.append(_plain(described))
    if not actions and "action_scale" in env:  # a task without managers
        return [_plain({"name": "action_scale", "scale": env["action_scale"]})]
    return actions


def _list_function_names(modifiers: Any) -> list[str | None]:
    listed = modifiers if isinstance(modifiers, list) else []
    return [_get_short_name(get_nested(modifier, "func")) for modifier in listed]


def _get_short_name(qualified: Any) -> str | None:
    """Return a function's or a class's own name, without the path of its module."""
    return qualified.replace(":", ".").rpartition(".")[2] if isinstance(qualified, str) else None


def _plain(value: Any, depth: int = 4) -> Any:
    """Return a value that JSON can hold, with no unset entries, and of a bounded size."""
    if isinstance(value, dict) and depth:
        items = [(key, _plain(item, depth - 1)) for key, item in list(value.items())[:_MAX_TERMS]]
        return {str(key)[:_MAX_TEXT]: item for key, item in items if item not in (None, [], {})}
    if isinstance(value, list) and depth:
        return [_plain(item, depth - 1) for item in value[:_MAX_TERMS]]
    is_number = isinstance(value, int | float) and abs(value) < 1e300
    return value if is_number or value is None else str(value)[:_MAX_TEXT]
