"""The end of every command that writes: what was written, and then the upload."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from ckptconv.cli import terminal
from ckptconv.cli.terminal import count, plural, say, size
from ckptconv.commands.output import OutputReport
from ckptconv.commands.reports import Checksums, Selected
from ckptconv.errors import listing

TRUST_WARNING = "--trust runs the checkpoint's code, with your permissions, in a child process."


def write(
    command: Callable[..., OutputReport],
    as_json: bool,
    quiet: bool,
    push: str | None = None,
    revision: str | None = None,
    public: bool = False,
    **options: Any,
) -> None:
    target = None
    if push or revision or public:
        from ckptconv.cli.push import checked_target, upload

        target = checked_target(push, revision, public, options["dst"])
    started = time.monotonic()
    with terminal.progress_bar("writing", quiet) as progress:
        report = command(**options, progress=progress)
    terminal.warn(*report.warnings)
    if not as_json and not quiet:
        _show(report, time.monotonic() - started)
    pushed = {}
    if target and not report.dry_run:
        pushed["commits"] = upload(report.destination, target, as_json, quiet).as_dict()["commits"]
    if as_json:
        terminal.say_json(report.as_dict() | pushed)


def selection(selected: Selected) -> str:
    facts = [f"step {selected.training_iteration}"] * (selected.training_iteration is not None)
    facts += [f"{selected.metric} {selected.value:.6g}"] if selected.value is not None else []
    name = "the final model" if selected.checkpoint == "." else selected.checkpoint
    return f"{name} ({', '.join(facts)})" if facts else name


def checked(checksums: Checksums) -> str:
    parts = [f"verified in {plural(len(checksums.verified), 'file')}"] * bool(checksums.verified)
    names = list(dict.fromkeys(name.rpartition("/")[2] for name in checksums.unchecked))
    return "; ".join(parts + [f"none to verify in {listing(names, 2)}"] * bool(names))


def _show(report: OutputReport, seconds: float) -> None:
    total = (
        f" ({size(sum(report.files.values()))}{'' if report.dry_run else f' in {seconds:.1f} s'})"
    )
    say(
        ("Would write " if report.dry_run else "Wrote ", "green"),
        (report.destination, "bold"),
        total,
    )
    rows = [("from", selection(report.selected))] if report.selected else []
    for name, model in report.models.items():
        facts = (
            f"{count(model.parameters)} parameters in {plural(model.tensors, 'tensor')},"
            f" {'/'.join(model.dtypes)}"
        )
        rows.append(("model", facts if name == "model" else f"{name}: {facts}"))
    if len(report.files) > 1 and not report.dry_run:
        rows.append(
            (
                "files",
                (
                    listing(report.files, 5)
                    if len(report.models) == 1
                    else listing((m.path for m in report.models.values()), 5)
                ),
            )
        )
    rows += [
        ("file", f"{size(amount):>8}  {name}")
        for name, amount in report.files.items()
        if report.dry_run
    ]
    rows += [("checksums", text) for text in [checked(report.checksums)] if text]
    rows += [("note", note) for note in report.notes]
    for label, text in rows:
        say((f"  {label:<11}", "dim"), text)
