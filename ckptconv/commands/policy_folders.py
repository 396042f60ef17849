"""Planning a policy folder in each of the three ways, and wording a refusal."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckptconv.commands.inspect_report import PolicyInfo
from ckptconv.commands.output import Output, folder_names
from ckptconv.commands.source import unless_changing
from ckptconv.core.agent import Agent
from ckptconv.core.model import Model, Provenance
from ckptconv.core.plan import FilePlan
from ckptconv.errors import CkptconvError, UnsupportedError, UsageError
from ckptconv.policy import folder
from ckptconv.policy.lowering.lower import lower
from ckptconv.policy.lowering.settings import parse_overrides
from ckptconv.policy.refusals import CannotRun, CustomNetwork, NeedsSettings

if TYPE_CHECKING:
    from ckptconv.commands.extract_policy import Extraction


def add_all(
    output: Output,
    models: Mapping[str, Model],
    extraction: Extraction,
    with_value: bool,
    command: list[str],
) -> None:
    overrides, source = parse_overrides(extraction.settings), output.source
    for name, sub_folder in folder_names(models).items():
        model = models[name]
        try:
            with unless_changing(source.place.store):
                written, plans = _plan(
                    model, source.provenance(model), extraction, overrides, with_value
                )
        except CannotRun as refusal:
            words = [*command, *(["--policy", name] if len(source.checkpoint.models) > 1 else [])]
            words += [
                word
                for key, value in extraction.settings.items()
                for word in ("--set", f"{key}={value}")
            ]
            raise _error(model, refusal, words, extraction) from None
        output.add(name, written, plans, sub_folder)


def _plan(
    model: Model,
    provenance: Provenance,
    extraction: Extraction,
    overrides: Mapping[str, Any],
    with_value: bool,
) -> tuple[Model, list[FilePlan]]:
    assert model.agent
    exported, notes = None, list[str]()
    if extraction.trust:
        from ckptconv.trust import export  # the one place that reaches it

        lowered, exported, note = export.run(
            model, model.agent(), overrides, extraction.python, extraction.onnx
        )
        notes.append(note)
    elif extraction.weights_only:
        try:
            lowered = lower(
                model, model.agent(), overrides, external_network=folder.left_to_the_user
            )
        except (CannotRun, UnsupportedError) as why:
            warning = f"{model.label}: only the weights were written, since {str(why).rstrip('.')}."
            return model.warned(warning), folder.plan_weights(model, provenance, str(why))
        notes.append("bring the network yourself, with load(network=MyNet()); README.md shows how")
    else:
        lowered = lower(model, model.agent(), overrides, with_value)
    written = replace(model, tensors=lowered.graph.weights).noted(*notes)
    written = written.warned(*(f"{model.label}: {warning}" for warning in lowered.warnings))
    return written, folder.plan(lowered, model.label, provenance, extraction.onnx, exported)


def next_commands(refusal: CannotRun, words: list[str], can_trust: bool) -> list[str]:
    if isinstance(refusal, NeedsSettings):
        flags = [
            word for key, value in refusal.examples.items() for word in ("--set", f"{key}={value}")
        ]
        return [shlex.join([*words, *flags])]
    ways = [
        "--weights-only",
        *(["--trust"] if isinstance(refusal, CustomNetwork) and can_trust else []),
    ]
    return [shlex.join([*words, way]) for way in ways]


def _can_trust(agent: Agent) -> bool:
    return bool(agent.code) and agent.framework == "torch"


def _error(
    model: Model, refusal: CannotRun, words: list[str], extraction: Extraction
) -> CkptconvError:
    problem = f"{model.label} cannot be extracted: {refusal}."
    if isinstance(refusal, NeedsSettings):
        (command,) = next_commands(refusal, words + ["--trust"] * extraction.trust, False)
        return UsageError(
            f"{problem} Say what is meant; the values here are only examples:\n  {command}"
        )
    first, *second = next_commands(refusal, words, bool(model.agent and _can_trust(model.agent())))
    if not isinstance(refusal, CustomNetwork):
        return UnsupportedError(f"{problem} To get its weights alone:\n  {first}")
    message = f"{problem} To bring the network yourself, as a plain nn.Module:\n  {first}"
    if second and not extraction.trust:
        message += (
            "\nOr, if you trust the file and have its training environment, to run its code:\n "
            f" {second[0]}"
        )
    return UnsupportedError(message)


def assess(model: Model, words: list[str]) -> tuple[PolicyInfo, list[str], list[str]]:
    """For `inspect`: the facts, the warnings that extraction would give, and what to run."""
    assert model.agent
    try:
        agent = model.agent()
    except CkptconvError as error:
        return PolicyInfo(None, None, None, False, str(error).rstrip(".")), [], []
    try:
        lowered = lower(model, agent, {})
    except (CannotRun, CkptconvError) as refusal:
        spaces = (
            str(space) if space else None for space in (agent.observation_space, agent.action_space)
        )
        info = PolicyInfo(
            agent.algorithm, next(spaces), next(spaces), False, str(refusal).rstrip(".")
        )
        return (
            info,
            [],
            (
                next_commands(refusal, words, _can_trust(agent))
                if isinstance(refusal, CannotRun)
                else []
            ),
        )
    info = PolicyInfo(
        lowered.algorithm, str(lowered.observation.original), str(lowered.actions), True, None
    )
    return info, [f"{model.label}: {warning}" for warning in lowered.warnings], [shlex.join(words)]
