"""`ckptconv.load_state_dict`: a whole model in memory, as torch tensors."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptconv import extras
from ckptconv.commands.lazy_access import to_torch
from ckptconv.core.facts import Facts, parse_facts
from ckptconv.errors import UsageError, format_names
from ckptconv.pipeline.accounting import summarize_omissions
from ckptconv.pipeline.base import open_base, resolve_base
from ckptconv.pipeline.convert import transform_model
from ckptconv.pipeline.opening import MAX_NAMES_OFFERED, open_input
from ckptconv.pipeline.options import ConvertOptions, Layout, NameOptions
from ckptconv.runs.select import SelectOptions
from ckptconv.storage.locate import PathLike
from ckptconv.storage.session import ReadSession
from ckptconv.transforms.cast import parse_dtype
from ckptconv.writers.formats import PT


def load_state_dict(
    src: PathLike,
    *,
    model: str | None = None,
    dtype: object = None,
    base: PathLike | None = None,
    unwrap: bool = False,
    settings: Mapping[str, object] | None = None,
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
) -> dict[str, Any]:
    """Load one model's whole state dict into memory as torch tensors on the CPU.

    There is no report, so warnings are issued through the `warnings` module.

    Args:
        src: A run, a checkpoint or a file in one: a path, `s3://...` or `hf://org/name`.
        model: The model to load, such as "actor" or a policy's id. Required if there are several.
        dtype: Cast floating-point tensors to float32, bfloat16, float16 or float64. Takes a name
            or a torch dtype.
        base: The model that training started from, as a folder or a Hub id. It supplies what the
            checkpoint lacks, such as frozen weights.
        unwrap: Remove `module.`, `_orig_mod.` and other wrapper prefixes from tensor names.
        settings: Values that the checkpoint doesn't record, as with `--set KEY=VALUE`.
        tag: Select the checkpoint that has this name, or this path within the source.
        trial: Select this trial of a run that has several.
        iteration: Select the checkpoint of this iteration or step.
        best: Select the best checkpoint by this metric.
        mode: "max" or "min": which end of `best` is better, if the run doesn't record that.

    Returns:
        A dict from names to torch tensors. Tied names share one tensor.

    Raises:
        UsageError: An argument is invalid, a choice or a setting is needed, or torch is missing.
        UnsupportedError: `src` is not a checkpoint, is not supported, or exceeds a limit.
        DamagedError: A file is corrupt.
        IncompleteError: Files are missing or unreachable, or changed while being read.
    """
    extras.require("torch", "torch", "load_state_dict")
    options = ConvertOptions(Layout(PT), NameOptions(unwrap=unwrap), parse_dtype(dtype))
    facts = Facts(parse_facts(settings))
    with ReadSession() as session:
        source = open_input(src, SelectOptions(tag, trial, iteration, best, mode), session, model)
        opened_base = open_base(base, session)
        models, general_warnings = source.load_with_weights(model, base=opened_base)
        if len(models) > 1:
            raise UsageError(
                f"{source.label} holds several models ({format_names(models, MAX_NAMES_OFFERED)}). "
                "Choose one with model=."
            )
        (selected,) = models.values()
        selected = replace(selected, metadata={})  # only the tensors are returned
        model_base = resolve_base(selected, opened_base, options, facts)
        converted = transform_model(selected, options, model_base, source, facts)
        loaded = {
            tensor: to_torch(tensor.load(session.tracker), tensor)
            for tensor in converted.unique_tensors
        }
        session.finish()
        general_warnings += summarize_omissions(source, models).warnings

    for warning in (*general_warnings, *converted.history.warnings):
        warnings.warn(warning, stacklevel=2)
    return {name: loaded[tensor] for name, tensor in converted.tensors.items()}
