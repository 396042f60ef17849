"""What to tell the user about a policy that cannot be extracted as it is, and what to run next."""

from __future__ import annotations

from collections.abc import Mapping

from ckptconv.core.model import Model
from ckptconv.errors import CkptconvError, Suggestion, UnsupportedError, UsageError
from ckptconv.pipeline.extraction import Extraction
from ckptconv.policy.refusals import CannotRun, CustomNetwork, NeedsSettings, Undecided
from ckptconv.storage import system


def suggestions_for(
    refusal: CannotRun, model: Model, command: list[str], is_a_plain_module: bool = False
) -> list[Suggestion]:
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

    if is_a_plain_module:  # whose weights are no policy's to us
        convert = system.command_line(["ckptconv", "convert", command[2], "weights.safetensors"])
        return [Suggestion("To get its weights alone:", convert)]

    weights_only = system.command_line([*command, "--weights-only"])
    if not isinstance(refusal, CustomNetwork):
        return [Suggestion("To get its weights alone:", weights_only)]

    ways = [Suggestion("To bring the network yourself, as a plain nn.Module:", weights_only)]
    agent = model.agent() if model.agent else None
    if agent is None or agent.framework != "torch":
        return ways
    file = f"FILE.py:{agent.custom_class}" if agent.custom_class else "FILE.py"
    with_code = system.command_line([*command, "--code", file])
    ways.insert(0, Suggestion("To build it from the file that defines it:", with_code))
    if agent.can_be_trusted:
        purpose = "Or, if you trust the file and have its training environment, to run its code:"
        ways.append(Suggestion(purpose, system.command_line([*command, "--trust"])))
    return ways


def as_error(
    refusal: CannotRun, model: Model, command: list[str], extraction: Extraction
) -> CkptconvError:
    """The error for a refused `command`, whose suggestions keep the settings already given."""
    problem = f"{model.label} cannot be extracted: {refusal}."
    command = command + _set_flags(extraction.settings)
    if isinstance(refusal, NeedsSettings | Undecided):
        command += extraction.flags_that_run_code
    suggestions = suggestions_for(refusal, model, command, "output" in extraction.settings)
    if isinstance(refusal, NeedsSettings):
        return UsageError(problem, suggestions)
    return UnsupportedError(problem, suggestions)


def _set_flags(settings: Mapping[str, object]) -> list[str]:
    flags = []
    for key, value in settings.items():
        flags += ["--set", f"{key}={value}"]
    return flags
