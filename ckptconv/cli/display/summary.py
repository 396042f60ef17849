"""The display of every command that writes: its progress, what it wrote, and then the upload."""

from __future__ import annotations

import posixpath
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from ckptconv.cli.display import terminal, usage_hint
from ckptconv.cli.display.text import Styled, format_count, format_size, pluralize
from ckptconv.commands.reports import OutputReport, name_checkpoint
from ckptconv.errors import format_names, require_no_warnings
from ckptconv.warning_kinds import WarningText

if TYPE_CHECKING:
    from ckptconv.engine.progress import Progress
    from ckptconv.pipeline.accounting import Omission
    from ckptconv.pipeline.opening import Selected
    from ckptconv.pipeline.publishing.hub import Repository
    from ckptconv.storage.session import Checksums

_LABEL_WIDTH = 11
_MAX_FILES = 5
_MAX_LEFT_OUT = 20
_NOUNS = {"entry": "saved value"}


class OutputRun:
    """One run of a command that writes, as the user sees it."""

    def __init__(self, dst: str, flags: dict[str, Any]) -> None:
        self._flags = flags
        self._repository: Repository | None = None
        self._started = time.monotonic()
        self.warnings: list[WarningText] = []  # about flags that only the command line has
        # This is checked now, so that a missing token doesn't waste a conversion.
        if any(map(flags.get, ("push", "revision", "public"))):
            from ckptconv.pipeline.publishing.push import parse_repository

            self._repository = parse_repository(dst, flags)

    def progress_bar(self) -> AbstractContextManager[Progress | None]:
        """Start timing, and return the progress bar. Call it once all `warnings` are in."""
        if self._flags["strict"]:
            require_no_warnings(self.warnings)
        self._started = time.monotonic()
        return terminal.progress_bar("writing", hidden=self._flags["quiet"])

    def finish(self, report: OutputReport) -> None:
        """Show what was written, and upload it if that was asked for."""
        report = replace(report, warnings=self.warnings + report.warnings)
        terminal.warn(*report.warnings)
        if not self._flags["json"] and not self._flags["quiet"]:
            _show(report, time.monotonic() - self._started, self._flags["verbose"])
        commits = {}
        if self._repository and not report.dry_run:
            from ckptconv.cli.push import upload

            pushed = upload(report.destination, self._repository, self._flags)
            commits["commits"] = pushed.as_dict()["commits"]
        if self._flags["json"]:
            terminal.say_json(report.as_dict() | commits)


def format_selection(selected: Selected) -> str:
    name = name_checkpoint(selected.checkpoint)
    facts = []
    if selected.training_iteration is not None:
        facts.append(f"step {selected.training_iteration}")
    if selected.value is not None:
        facts.append(f"{selected.metric} {selected.value:.6g}")
    return f"{name} ({', '.join(facts)})" if facts else name


def format_checksums(checksums: Checksums) -> str:
    """Summarize which checksums were verified. The text is empty if no weights were read."""
    parts = []
    if checksums.verified:
        parts.append(f"verified in {pluralize(len(checksums.verified), 'file')}")
    if checksums.unchecked:
        names = dict.fromkeys(map(posixpath.basename, checksums.unchecked))
        parts.append(f"none to verify in {format_names(names, 2)}")
    return "; ".join(parts)


def format_left_out(left_out: Sequence[Omission], several_models: bool, verbose: bool) -> list[str]:
    """Summarize routine omissions in one line or, if `verbose`, list all names by reason."""
    if not verbose:
        kinds = Counter(omission.kind for omission in left_out if not omission.warning)
        counts = [pluralize(amount, _NOUNS.get(kind, kind)) for kind, amount in kinds.items()]
        return [f"{', '.join(counts)}; --verbose says which and why"] if counts else []
    names_by_reason: dict[str, list[str]] = {}
    for omission in left_out:
        prefix = f"{omission.model}: " if several_models and omission.model else ""
        names_by_reason.setdefault(omission.reason, []).append(prefix + omission.name)
    return [
        f"{format_names(names, _MAX_LEFT_OUT)} ({reason})"
        for reason, names in names_by_reason.items()
    ]


def _show(report: OutputReport, seconds: float, verbose: bool) -> None:
    total = format_size(sum(report.files.values()))
    destination = Styled(report.destination, "bold")
    if report.dry_run:
        terminal.say(Styled("Would write ", "green"), destination, f" ({total})")
    else:
        terminal.say(Styled("Wrote ", "green"), destination, f" ({total} in {seconds:.1f} s)")
    for label, text in chain(_describe_contents(report), _describe_remarks(report, verbose)):
        terminal.say_fact(label, _LABEL_WIDTH, text)
    if report.layout == "policy" and not report.dry_run:
        usage_hint.show(report)


def _describe_contents(report: OutputReport) -> Iterator[tuple[str, str]]:
    """Yield the lines on the source, the models and the files, each as a label and its text."""
    if report.averaged:
        yield "mean of", ", ".join(map(name_checkpoint, report.averaged))
    elif report.selected:
        yield "from", format_selection(report.selected)
    for name, model in report.models.items():
        tensors = pluralize(model.tensors, "tensor")
        text = f"{format_count(model.parameters)} parameters in {tensors}, {'/'.join(model.dtypes)}"
        yield "model", text if name == "model" else f"{name}: {text}"

    if report.dry_run:
        for name, amount in report.files.items():
            yield "file", f"{format_size(amount):>8}  {name}"
    elif len(report.models) > 1:
        yield "files", format_names((model.path for model in report.models.values()), _MAX_FILES)
    elif len(report.files) > 1:
        yield "files", format_names(report.files, _MAX_FILES)


def _describe_remarks(report: OutputReport, verbose: bool) -> Iterator[tuple[str, str]]:
    """Yield the lines on checks, omissions and notes, each as a label and its text."""
    if verbose:
        if text := format_checksums(report.checksums):
            yield "checksums", text
        for check in report.checks:
            yield "checked", check
    for text in format_left_out(report.left_out, len(report.models) > 1, verbose):
        yield "left out", text
    for note in report.notes:
        yield "note", note
