"""Fallbacks for spaces and connectors that a checkpoint lacks, or that --set overrides."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckptconv.core.policy_spec import Flatten, ObservationStep, Preprocessor, UnknownStep
from ckptconv.core.spaces import Space
from ckptconv.policy.graph import Graph
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.lowering.space_parser import parse_space

_CONNECTORS_EXPLANATION = (
    "If training used a filter such as MeanStdFilter, only the whole checkpoint has its "
    "statistics, so pass that instead"
)


@dataclass(frozen=True)
class NetworkWidths:
    """The input and output sizes of a network or of one layer."""

    inputs: int
    outputs: int
    action_range: float | None = None  # set if the outputs are likelier a Box within ± this


EXAMPLE_WIDTHS = NetworkWidths(inputs=1, outputs=2)  # where the weights give no hint


def resolve_spaces(
    graph: Graph, preprocessor: Preprocessor, settings: Settings
) -> tuple[Space, Space]:
    """Return the observation space and the action space, each from --set or else as saved.

    A space that is in neither is recorded as missing and replaced by an example that fits the
    weights, so that lowering can continue and find the other missing settings too.
    """
    policy_spec = settings.policy_spec
    widths = (policy_spec.lowering.guess_widths or guess_widths)(graph, settings)
    example = f"Box(-inf, inf, ({widths.inputs},))"
    observation_space = _resolve_space(settings, "observation_space", preprocessor.space, example)
    example = f"Discrete({widths.outputs})"
    if limit := widths.action_range:
        example = f"Box({-limit:g}, {limit:g}, ({widths.outputs},))"
    action_space = _resolve_space(settings, "action_space", policy_spec.action_space, example)
    return observation_space, action_space


def _resolve_space(settings: Settings, key: str, saved: Space | None, example: str) -> Space:
    if saved and key not in settings.overrides:
        return saved
    return parse_space(key, settings.get(key, example, required=True))


def guess_widths(graph: Graph, settings: Settings) -> NetworkWidths:
    """Guess the input width from the first matrix among the weights."""
    first = next(iter(find_matrices(graph).values()), EXAMPLE_WIDTHS)
    return NetworkWidths(inputs=first.inputs, outputs=EXAMPLE_WIDTHS.outputs)


def find_matrices(graph: Graph) -> dict[str, NetworkWidths]:
    """Return the widths of each weight that has two dimensions and is not empty."""
    matrices = {}
    for name, tensor in graph.available.items():
        if len(tensor.shape) != 2 or not tensor.numel:
            continue
        rows, columns = tensor.shape
        if name.endswith("/kernel"):  # Keras stores a matrix transposed
            matrices[name] = NetworkWidths(inputs=rows, outputs=columns)
        else:
            matrices[name] = NetworkWidths(inputs=columns, outputs=rows)
    return matrices


def add_fallback_connectors(
    preprocessor: Preprocessor, space: Space, settings: Settings
) -> Preprocessor:
    """Return the preprocessor with a fallback for connectors that are unknown or weren't saved.

    `--set connectors` chooses the fallback. Without it, a nested or discrete `space` that was not
    saved either is assumed to have been flattened.
    """
    is_flattened = any(isinstance(step, Flatten) for step in preprocessor.steps)
    needs_flattening = preprocessor.space is None and (space.is_nested or space.sizes)
    if settings.policy_spec.lacks_connectors or "connectors" in settings.overrides:
        choices = ("flatten", "none") if needs_flattening else ("none", "flatten")
        choice = settings.ask("connectors", choices, _CONNECTORS_EXPLANATION)
        fallback = (Flatten(),) if choice == "flatten" else ()
        return replace(preprocessor, steps=_replace_unknown_steps(preprocessor.steps, fallback))
    if needs_flattening and not is_flattened and settings.policy_spec.lowering.flattens_by_default:
        return replace(preprocessor, steps=(Flatten(), *preprocessor.steps))
    return preprocessor


def _replace_unknown_steps(
    steps: tuple[ObservationStep, ...], fallback: tuple[ObservationStep, ...]
) -> tuple[ObservationStep, ...]:
    """Replace each unknown step with `fallback`, or return `fallback` if there are no steps."""
    if not steps:
        return fallback
    groups = (fallback if isinstance(step, UnknownStep) else (step,) for step in steps)
    return tuple(step for group in groups for step in group)
