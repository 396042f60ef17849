"""What `convert` does to a model, in order, and how the result is laid out."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from ckptconv.commands.base import open_base
from ckptconv.commands.output import Output, folder_names
from ckptconv.commands.source import Source, unless_changing
from ckptconv.core.dtypes import DType
from ckptconv.core.model import Base, Model, Provenance
from ckptconv.core.plan import FilePlan
from ckptconv.errors import UsageError, listing
from ckptconv.hf import critic, peft_names
from ckptconv.hf import folder as layout
from ckptconv.storage.locate import PathLike
from ckptconv.transforms import completeness, lora, names
from ckptconv.transforms.cast import cast, parse_dtype
from ckptconv.writers import hf_folder, shards

_FILE_FORMATS = {
    ".pt": "pt",
    ".pth": "pt",
    ".ckpt": "pt",
    ".bin": "pt",
    ".safetensors": "safetensors",
}
_NOT_WRITTEN = (".onnx", ".gguf", ".ggml", ".h5", ".hdf5", ".keras", ".pb", ".tflite", ".npz",
                ".npy", ".pkl", ".pickle", ".msgpack", ".mlmodel", ".engine", ".pt2", ".zip",
                ".tar", ".gz", ".json")  # fmt: skip
_UNITS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Recipe:
    format: str = "hf"
    is_one_file: bool = False
    dtype: DType | None = None
    base: PathLike | None = None
    merge_lora: bool = False
    lora_alpha: float | None = None
    with_value: bool = False
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    unwrap: bool = False
    max_shard_size: int = 5 * 10**9

    @classmethod
    def parse(
        cls,
        dst: PathLike,
        to: str | None = None,
        dtype: object = None,
        max_shard_size: str | int = "5GB",
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        **others: Any,
    ) -> Recipe:
        """From the arguments as a user gives them."""
        globs = ((one,) if isinstance(one, str) else tuple(one) for one in (include, exclude))
        return cls(
            *_format_for(os.fspath(dst), to),
            dtype=None if dtype is None else parse_dtype(dtype),
            include=next(globs),
            exclude=next(globs),
            max_shard_size=_parse_size(max_shard_size),
            **others,
        )


def _format_for(dst: str, to: str | None) -> tuple[str, bool]:
    """The format, and whether it is one file."""
    suffix = posixpath.splitext(dst)[1].lower()
    if to not in (None, "pt", "safetensors", "hf"):
        raise UsageError(f"--to {to} is not one of pt, safetensors and hf.")
    if suffix in _NOT_WRITTEN:
        advice = "For a policy, use `extract-policy --onnx`. " * (suffix == ".onnx")
        raise UsageError(
            f"{dst}: ckptconv doesn't write {suffix} files. {advice}Name a .pt or .safetensors"
            " file, or a folder."
        )
    if suffix not in _FILE_FORMATS:
        return to or "hf", False
    if to not in (None, _FILE_FORMATS[suffix]):
        raise UsageError(
            f"{dst} names a {suffix} file, which --to {to} doesn't write. Drop --to, or name a"
            " folder."
        )
    return _FILE_FORMATS[suffix], True


def _parse_size(size: str | int) -> int:
    """As transformers reads it: 1 GB is 10^9 bytes, and 1 GiB is 2^30."""
    match = re.fullmatch(
        r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower()
    )
    amount = int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]) if match else 0
    if amount < 1:
        raise UsageError(f"--max-shard-size {size} is not a size, such as 500MB or 5GB.")
    return amount


def plan_models(
    source: Source, wanted: str | None, recipe: Recipe, folders: Mapping[str, str] | None = None
) -> Output:
    """`folders` gives other names to the models' sub-folders."""
    splits = recipe.with_value and list(source.checkpoint.models) == ["model"]
    models, warnings = source.with_weights(None if splits else wanted)
    if (
        recipe.with_value
        and len(models) == 1
        and critic.has_value_head(only := next(iter(models.values())))
    ):
        models = {
            n: m for n, m in critic.split_value_head(only).items() if wanted in (None, "model", n)
        }
    if recipe.with_value and "critic" not in models and wanted != "actor":
        source.load("critic")  # raises, with the reason
    if not models or (recipe.is_one_file and len(models) > 1):
        raise UsageError(
            f"{source.place.label} holds several models"
            f" ({listing(models or ['actor', 'critic'], 20)}). Choose one with --model, or name a"
            " folder to get them all."
        )
    base, store = open_base(recipe.base) if recipe.base else (None, None)
    output = Output(source, recipe.format, warnings, [store] if store else [])
    for name, folder in folder_names(models).items():
        with unless_changing(source.place.store):
            model = transformed(models[name], recipe, base, source)
        provenance = source.provenance(model, base.hub_id if base else None)
        output.add(
            name, model, _laid_out(model, recipe, provenance), (folders or {}).get(folder, folder)
        )
    return output


def transformed(model: Model, recipe: Recipe, base: Base | None, source: Source) -> Model:
    is_hf = recipe.format == "hf"
    # In a merge, a glob means the merged tensors, unless it names one of several adapters.
    early = [g for g in recipe.exclude if not recipe.merge_lora or _is_for_adapter(model, g)]
    late = [glob for glob in recipe.exclude if glob not in early]
    model = _selected(model, () if recipe.merge_lora else recipe.include, early, base)
    if wrappers := " and ".join(names.wrappers_in(model.tensors)):
        if (
            recipe.unwrap
            or recipe.merge_lora
            or (is_hf and layout.is_for_transformers(model, base))
        ):
            model = model.renamed(names.unwrapped).noted(f"removed {wrappers} from the names")
        else:
            model = model.noted(f"the names have {wrappers} in them, which --unwrap removes")
    if recipe.merge_lora:
        model = lora.merge(model, base, recipe.lora_alpha, recipe.dtype)
        model = _selected(model, recipe.include, late, base)
    if is_hf and peft_names.has_lora(model.tensors):  # an adapter needs nothing that was frozen
        model = replace(model, absent={}, lacks_frozen=False)
    model = completeness.fill_from(model, base)
    model = completeness.require_whole(model, source.shards_beside, bool(recipe.include))
    if recipe.rename:
        model = names.rename(model, recipe.rename)
    if recipe.dtype:
        model = cast(model, recipe.dtype)
    return layout.for_hf(model, base, recipe.lora_alpha) if is_hf else model


def _selected(
    model: Model, include: Sequence[str], exclude: Sequence[str], base: Base | None
) -> Model:
    if not include and not exclude:
        return model
    is_adapter = peft_names.has_lora(model.tensors)
    return names.select(
        model if is_adapter else completeness.fill_from(model, base), include, exclude
    )


def _is_for_adapter(model: Model, glob: str) -> bool:
    matched = [name for name in model.tensors if fnmatchcase(name, glob)]
    adapters = (
        f".{match['adapter']}." for n in matched if (match := peft_names.FACTOR.fullmatch(n))
    )
    return any(name in glob for name in adapters)


def _laid_out(model: Model, recipe: Recipe, provenance: Provenance) -> list[FilePlan]:
    if recipe.format == "hf":
        return hf_folder.plan(model, recipe.max_shard_size, provenance)
    if recipe.is_one_file:
        return [shards.WRITERS[recipe.format]("", model.tensors, provenance.as_json())]
    return shards.plan(model.tensors, recipe.format, recipe.max_shard_size, provenance.as_json())
