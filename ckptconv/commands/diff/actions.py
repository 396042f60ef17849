"""`diff --actions`: compares two policies' actions on the same seeded random steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptconv.commands.diff.results import Comparison, Difference
from ckptconv.commands.diff.sides import (
    narrow_choice,
    open_both,
    warn_unused_model,
)
from ckptconv.core.arrays import Array
from ckptconv.core.spaces import Path
from ckptconv.engine.difference import Tolerance, ValueDifference
from ckptconv.errors import UnsupportedError
from ckptconv.frameworks.policy_folder import reader as policy_folder_reader
from ckptconv.pipeline.opening import Input, find_onnx_file, open_input
from ckptconv.pipeline.policies.loading import Actor, Actors, load_actors
from ckptconv.pipeline.policies.onnx_input import load_onnx_actors, require_nothing_selected
from ckptconv.policy.action_tolerance import find_wrong_actions
from ckptconv.policy.folder import examples
from ckptconv.policy.lowering.lower import make_unused_setting_warning
from ckptconv.policy.onnx_policy import OnnxPolicy
from ckptconv.policy.program import PolicyProgram
from ckptconv.runs.select import SelectOptions
from ckptconv.storage.locate import PathLike
from ckptconv.storage.session import ReadSession
from ckptconv.storage.tree import File
from ckptconv.warning_kinds import Warn, WarningText, make_no_effect_warning

_STEPS = 8  # per episode
_MAX_EPISODES = 128
_MIN_EPISODES = 4
_MAX_VALUES_PER_STEP = 1 << 18  # so that large images get fewer episodes
_ROUNDING_TOLERANCE = Tolerance(absolute=1e-5, relative=1e-4)


def open_sides(
    a: PathLike, b: PathLike, options: SelectOptions, session: ReadSession, model: str | None
) -> list[Input | File]:
    """Open both sides, either of which may be an ONNX file."""
    graphs = [find_onnx_file(path, session) for path in (a, b)]
    if not any(graphs):
        return [*open_both(a, b, options, session, model)]
    if graphs[0] and graphs[1]:
        require_nothing_selected(graphs[0], options)
    pairs = zip((a, b), graphs, strict=True)
    return [graph or open_input(path, options, session, model) for path, graph in pairs]


def compare_actions(
    sides: list[Input | File],
    wanted: str | None,
    tolerance: Tolerance,
    seed: int,
    settings: Mapping[str, Any],
    trust: bool,
) -> Comparison:
    """Compare the actions of two inputs' policies. A zero tolerance still allows rounding error."""
    # A finished policy takes no settings. It warns about them only if both sides are finished.
    are_both_finished = all(map(_is_finished, sides))

    def load(side: Input | File) -> Actors:
        own_settings = settings if are_both_finished or not _is_finished(side) else {}
        if isinstance(side, File):
            return load_onnx_actors(side, own_settings)
        return load_actors(side, narrow_choice(side, wanted), "--model", own_settings, trust)

    a, b = map(load, sides)
    sources = [side for side in sides if isinstance(side, Input)]
    takers = [actors for actors, side in zip((a, b), sides, strict=True) if not _is_finished(side)]
    warnings = _drop_false_alarms(a.warnings + b.warnings, takers, settings)
    comparison = Comparison(warnings + warn_unused_model(sources, wanted))
    actors = [*a.by_name.values(), *b.by_name.values()]
    if trust and not any(actor.program.files for actor in actors):
        why = "neither side has a policy.pt2"
        comparison.warnings.append(make_no_effect_warning("--trust", why))
    if len(a.by_name) > 1 and len(b.by_name) > 1:
        _compare_multi_agent(a.by_name, b.by_name, tolerance, seed, comparison)
    else:
        pair = a.only(sides[0].label, "--model"), b.only(sides[1].label, "--model")
        _compare_pair(*pair, "", tolerance, seed, comparison)
    return comparison


def _drop_false_alarms(
    warnings: list[WarningText], takers: list[Actors], settings: Mapping[str, Any]
) -> list[WarningText]:
    """Drop the warning that one side has no use for a setting, if the other side has."""
    for unused in map(make_unused_setting_warning, settings):
        if not all(any(text.endswith(unused) for text in side.warnings) for side in takers):
            warnings = [text for text in warnings if not text.endswith(unused)]
    return warnings


def _is_finished(side: Input | File) -> bool:
    return isinstance(side, File) or side.checkpoint.format == policy_folder_reader.FORMAT


def _compare_multi_agent(
    a: dict[str, Actor], b: dict[str, Actor], tolerance: Tolerance, seed: int, result: Comparison
) -> None:
    for name in a | b:
        if name in a and name in b:
            _compare_pair(a[name], b[name], f"{name}/", tolerance, seed, result)
        else:
            kind = "only_in_a" if name in a else "only_in_b"
            result.differences.append(Difference(name, kind, None, None))


def _compare_pair(
    a: Actor, b: Actor, prefix: str, tolerance: Tolerance, seed: int, result: Comparison
) -> None:
    if mismatch := _find_mismatch(a.program, b.program, prefix):
        result.differences.append(mismatch)
        return

    size = sum(value.size for value in a.program.inputs)
    episodes = min(max(_MAX_VALUES_PER_STEP // size, _MIN_EPISODES), _MAX_EPISODES)
    # An ONNX file doesn't show where its observations lie.
    drawn_for = b.program if _is_onnx(a) else a.program
    inputs = examples.sample_inputs(drawn_for, _STEPS, episodes, seed)
    outputs_a, outputs_b = _run_policy(a, inputs), _run_policy(b, inputs)
    result.compared += _STEPS * episodes

    scores_a, scores_b = outputs_a.pop("dist_inputs"), outputs_b.pop("dist_inputs")
    differences = []
    for path in a.program.leaves("action"):
        name = "action" + "".join(f"[{key!a}]" for key in path)
        actions_a, actions_b = outputs_a[name], outputs_b[name]
        is_wrong = _find_wrong_steps(b.program, path, actions_a, actions_b, tolerance)
        gap = _measure_gap(actions_a, actions_b, is_wrong)
        result.gap = result.gap.merged_with(gap)
        if gap.elements:
            figures = gap.elements, gap.max_abs, gap.max_rel
            differences.append(Difference(prefix + name, "values", None, None, *figures))
            result.warnings += _explain_by_clipping(a, b, path, actions_a, actions_b)
            result.warnings += _explain_by_clipping(b, a, path, actions_b, actions_a)
    result.differences += differences
    allowed = _ROUNDING_TOLERANCE if tolerance.is_exact else tolerance
    # An exported file gives only its actions.
    are_comparable = scores_a.shape == scores_b.shape and not any(map(_is_onnx, (a, b)))
    if are_comparable and not differences and not _is_close(scores_a, scores_b, allowed).all():
        result.warnings.append(Warn.OUTPUTS_DIFFER(a=a.program.label, b=b.program.label))


def _find_mismatch(a: PolicyProgram, b: PolicyProgram, prefix: str) -> Difference | None:
    """Return the space or the mask that keeps two policies from taking the same steps, if any."""
    for role in ("observation", "action"):
        if _get_space_shapes(a, role) != _get_space_shapes(b, role):
            key = f"{role}_space"
            return Difference(prefix + key, "shape", a.spec[key], b.spec[key])
    mask_a, mask_b = ("a mask" if "mask" in program.spec else "none" for program in (a, b))
    return None if mask_a == mask_b else Difference(f"{prefix}mask", "shape", mask_a, mask_b)


def _explain_by_clipping(
    first: Actor, second: Actor, path: Path, clipped: Array, unclipped: Array
) -> list[WarningText]:
    """Return a warning if the second policy's actions are the first's, but for its bounds."""
    if clipped.dtype.kind != "f":
        return []
    low, high = clipped.min(), clipped.max()
    bounded = unclipped.clip(low, high)
    share = _ROUNDING_TOLERANCE.absolute
    if low == high or find_wrong_actions(first.program, path, bounded, clipped, share).any():
        return []
    return [Warn.NOT_CLIPPED(a=first.program.label, b=second.program.label, low=low, high=high)]


def _is_onnx(actor: Actor) -> bool:
    return isinstance(actor.policy, OnnxPolicy)


def _get_space_shapes(program: PolicyProgram, role: str) -> dict[object, object]:
    """Return the shapes and sizes of a space, which must match for two policies to share steps."""
    return {
        path: (program.value(leaf["name"]).shape, leaf.get("sizes"))
        for path, leaf in program.leaves(role).items()
    }


def _run_policy(actor: Actor, inputs: examples.Steps) -> dict[str, Array]:
    try:
        return examples.run_episodes(actor.policy, inputs)
    except IndexError:
        raise UnsupportedError(
            f"{actor.program.label} uses its observation as an index, and its space doesn't bound "
            "that. Compare it with recorded steps instead: `ckptconv evaluate --replay`."
        ) from None


def _is_close(a: Array, b: Array, tolerance: Tolerance) -> Array:
    return np.isclose(a, b, tolerance.relative, tolerance.absolute, equal_nan=True)


def _find_wrong_steps(
    program: PolicyProgram, path: Path, a: Array, b: Array, tolerance: Tolerance
) -> Array:
    """Return whether each step differs. Choices must be equal, whatever the tolerance."""
    if tolerance.is_exact or b.dtype.kind != "f":
        return find_wrong_actions(program, path, a, b, share=_ROUNDING_TOLERANCE.absolute)
    return np.asarray(~_is_close(a, b, tolerance).reshape(*a.shape[:2], -1).all(axis=-1))


def _measure_gap(a: Array, b: Array, is_wrong: Array) -> ValueDifference:
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(abs(a.astype(float) - b))
        max_rel = float((errors / abs(b))[b != 0].max(initial=0))
    return ValueDifference(int(is_wrong.sum()), float(errors.max()), max_rel)
