"""Loading a checkpoint or a policy folder to run in this process. Nothing is written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptconv import extras
from ckptconv.core.model import Model
from ckptconv.core.policy_files import ONNX_GRAPH, TORCH_PROGRAM
from ckptconv.errors import (
    CkptconvError,
    DamagedError,
    Suggestion,
    UnsupportedError,
    UsageError,
    format_names,
    make_damaged_error,
    make_set_flags,
    split_error,
)
from ckptconv.hf.kinds import get_kind
from ckptconv.pipeline.command_line import PROGRAM
from ckptconv.pipeline.opening import MAX_NAMES_OFFERED, Input, Loaded
from ckptconv.pipeline.policies import planning
from ckptconv.pipeline.policies.options import PolicyOptions
from ckptconv.policy.folder import loading as folder_loading
from ckptconv.policy.folder import verification
from ckptconv.policy.program import PolicyProgram
from ckptconv.policy.runtime.policy import Policy
from ckptconv.runs.run import FINAL_MODEL_PATH
from ckptconv.warning_kinds import WarningText, make_no_effect_warning


@dataclass(frozen=True)
class Actor:
    """One policy, loaded on our own runtime."""

    program: PolicyProgram
    policy: Policy


@dataclass(frozen=True)
class Actors:
    """The policies of one input, by name, and the warnings from reading them."""

    by_name: dict[str, Actor]
    warnings: list[WarningText]

    def only(self, label: str, flag: str) -> Actor:
        if len(self.by_name) > 1:
            names = format_names(self.by_name, MAX_NAMES_OFFERED)
            raise UsageError(f"{label} holds several policies ({names}). Choose one with {flag}.")
        (actor,) = self.by_name.values()
        return actor


def load_actors(
    source: Input, wanted: str | None, flag: str, settings: Mapping[str, Any], trust: bool
) -> Actors:
    """Load the `wanted` policy, or all of them. `flag` is the option that selects one."""
    models, warnings = source.load_policies(wanted, flag)
    for model in models.values():
        if get_kind(model) != "policy":
            raise UnsupportedError(
                f"{model.label} is not an RL policy that ckptconv knows. If it is a custom "
                "network's, run `ckptconv extract-policy` with --code, and pass that folder."
            )
    folders = {name: model for name, model in models.items() if model.policy_folder}
    others = {name: model for name, model in models.items() if name not in folders}
    programs = {name: _read_saved_program(model, trust) for name, model in folders.items()}
    if others:
        extracted, warnings = _extract_programs(source, (others, warnings), settings)
        programs |= extracted
    elif settings:
        why = f"{source.label} has been extracted already"
        warnings.append(make_no_effect_warning("--set", why))
    source.session.finish()
    actors = {name: Actor(program, _load_program(program)) for name, program in programs.items()}
    return Actors(actors, warnings)


def _extract_programs(
    source: Input, loaded: Loaded, settings: Mapping[str, Any]
) -> tuple[dict[str, PolicyProgram], list[WarningText]]:
    try:
        output = planning.plan_all(source, loaded, PolicyOptions(settings=settings), False)
    except CkptconvError as error:
        problem, suggestions = split_error(error)
        if not suggestions:
            raise
        redirected = [
            _redirect_to_extract_policy(suggestion, source, settings) for suggestion in suggestions
        ]
        raise type(error)(problem, redirected) from None
    return output.programs, output.warnings


def _redirect_to_extract_policy(
    suggestion: Suggestion, source: Input, settings: Mapping[str, Any]
) -> Suggestion:
    """Redirect a suggestion to `extract-policy` if it needs any flag other than --set."""
    if suggestion.instead or set(suggestion.flags[::2]) == {"--set"}:
        return suggestion
    path = source.given
    if source.selected and source.selected.checkpoint not in ("", FINAL_MODEL_PATH):
        path = f"{path}/{source.selected.checkpoint}"
    command = [PROGRAM, "extract-policy", path, "policy", *make_set_flags(settings)]
    return replace(suggestion, instead=command)


def _read_saved_program(model: Model, trust: bool) -> PolicyProgram:
    program = folder_loading.read_program(model)
    if verification.is_replaced(model, program.spec, ONNX_GRAPH):
        raise DamagedError(
            f"{model.label} has another {ONNX_GRAPH} than the one that was written with it. "
            "Extract it again, or pass that file itself."
        )
    if not program.has_network:
        raise UnsupportedError(
            f"{model.label} has no network, since it was extracted --weights-only. "
            "Extract it again with --code."
        )
    if not program.has_lowered_network and not trust:
        raise UsageError(
            f"{model.label} has its network in {TORCH_PROGRAM}, which is code. "
            "If you trust the folder, pass --trust to run it."
        )
    return folder_loading.add_exported_files(program, model)


def _load_program(program: PolicyProgram) -> Policy:
    if program.has_lowered_network:
        return program.load()
    extras.require("torch", "torch", f"running {TORCH_PROGRAM}")
    try:
        return program.load("torch", program.files[TORCH_PROGRAM])
    except Exception as error:  # torch has no one error for a file that it cannot load
        raise make_damaged_error(program.label, f"torch cannot load its {TORCH_PROGRAM}") from error
