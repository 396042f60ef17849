"""What to tell the user about a policy that cannot be extracted as it is, and what to run next."""

from __future__ import annotations

from collections.abc import Mapping

from ckptconv.core.model import Model
from ckptconv.errors import CkptconvError, Suggestion, UnsupportedError, UsageError
from ckptconv.pipeline.extraction import Extraction
from ckptconv.policy.refusals import CannotRun, CustomNetwork, NeedsSettings, Undecided
from ckptconv.storage import system


def suggestions_for(refusal: CannotRun, model: Model, command: list[str]) -> list[Suggestion]:
    """The ways past a refusal, each being `command` with more flags."""
    if isinstance(refusal, NeedsSettings):
        with_settings = system.command_line(command + _set_flags(refusal.examples))
        return [Suggestion("Say what is meant; the values here are only examples:", with_settings)]

    if isinstance(refusal, Undecided):
        return [
            Suggestion(
                "If this one is right:", system.command_line(command + _set_flags(refusal.examples))
            )
        ]

    weights_only = system.command_line([*command, "--weights-only"])
    if not isinstance(refusal, CustomNetwork):
        return [Suggestion("To get its weights alone:", weights_only)]

    ways = [Suggestion("To bring the network yourself, as a plain nn.Module:", weights_only)]
    if _could_be_trusted(model):
        purpose = "Or, if you trust the file and have its training environment, to run its code:"
        ways.append(Suggestion(purpose, system.command_line([*command, "--trust"])))
    return ways


def as_error(
    refusal: CannotRun, model: Model, command: list[str], extraction: Extraction
) -> CkptconvError:
    """The error for a refused `command`, whose suggestions keep the settings already given."""
    problem = f"{model.label} cannot be extracted: {refusal}."
    command = command + _set_flags(extraction.settings)
    if isinstance(refusal, NeedsSettings):
        if extraction.trust:
            command.append("--trust")
        return UsageError(problem, suggestions_for(refusal, model, command))

    suggestions = suggestions_for(refusal, model, command)
    if extraction.trust:
        del suggestions[1:]  # it has just been tried
    return UnsupportedError(problem, suggestions)


def _set_flags(settings: Mapping[str, object]) -> list[str]:
    flags = []
    for key, value in settings.items():
        flags += ["--set", f"{key}={value}"]
    return flags


def _could_be_trusted(model: Model) -> bool:
    """Whether the checkpoint records what --trust needs to rebuild its network."""
    if model.agent is None:
        return False
    agent = model.agent()
    return bool(agent.paths_for_trust) and agent.framework == "torch"
