"""Writing and publishing a planned output, for every command that writes one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ckptconv.engine import local
from ckptconv.engine.io_settings import choose_io_settings
from ckptconv.engine.progress import Progress, make_progress_counter
from ckptconv.errors import require_no_warnings
from ckptconv.pipeline.options import build_dataclass
from ckptconv.pipeline.output import Output
from ckptconv.pipeline.publishing.known_files import open_destination
from ckptconv.pipeline.publishing.replacing import check_input_preserved, check_replaceable
from ckptconv.storage.destination import ReplaceOptions, StagingArea
from ckptconv.storage.locate import PathLike, is_url
from ckptconv.storage.session import Checksums
from ckptconv.warning_kinds import make_no_effect_warning


@dataclass(frozen=True)
class WriteOptions:
    """The options that control how any output is written."""

    replace_options: ReplaceOptions = field(default_factory=ReplaceOptions)
    dry_run: bool = False
    ray: str | None = None  # the address of a cluster to write on
    progress: Progress | None = None
    strict: bool = False  # publish nothing if there is a warning


def parse_write_options(arguments: Mapping[str, Any]) -> WriteOptions:
    replace_options = build_dataclass(ReplaceOptions, arguments)
    return build_dataclass(WriteOptions, arguments, replace_options=replace_options)


def write_atomically(output: Output, dst: PathLike, write_options: WriteOptions) -> Checksums:
    """Write the output whole or not at all, and return which input checksums were verified."""
    session, replace_options = output.source.session, write_options.replace_options
    target = open_destination(dst)
    if output.is_single_file:
        target.expect_one_file(replace_options)
    check_input_preserved(target, output, replace_options)
    check_target = partial(check_replaceable, target, output, replace_options)
    check_target()
    target.check_free_space(output.sizes)
    if not replace_options.sync and is_url(target.path):
        why = "a bucket has no disk to wait for"
        output.general_warnings.append(make_no_effect_warning("--no-sync", why))
    if write_options.ray and 2 * session.unpacked_bytes > sum(output.sizes.values()):
        why = "the input had to be unpacked here, and each task would do that again"
        output.general_warnings.append(make_no_effect_warning("--ray", why))
        write_options = replace(write_options, ray=None)
    if write_options.strict:
        require_no_warnings(output.warnings)
    if write_options.dry_run:
        return Checksums(verified=[], unchecked=[])

    names = list(output.sizes)
    with target.staged(names, replace_options, check_again=check_target) as staging_area:
        _write(output, staging_area, write_options)
        checksums = session.finish()  # in the block, so a bad checksum publishes nothing
        if write_options.strict:
            require_no_warnings(output.warnings)
    output.general_warnings += target.warnings
    return checksums


def _write(output: Output, staging_area: StagingArea, write_options: WriteOptions) -> None:
    session = output.source.session
    io_settings = choose_io_settings(session)
    advance = make_progress_counter(sum(output.sizes.values()), write_options.progress)
    if write_options.ray:
        from ckptconv.engine import on_ray

        on_ray.write_all(
            output.plans, staging_area, io_settings, session.tracker, advance, write_options.ray
        )
    else:
        for plan in output.plans:
            local.write(plan, staging_area, io_settings, session.tracker, advance)
