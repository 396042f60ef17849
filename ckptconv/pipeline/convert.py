"""What `convert` does to each model, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ckptconv.core.model import Base, Model, Provenance
from ckptconv.core.plan import FilePlan
from ckptconv.errors import UsageError, listing
from ckptconv.hf import critic, peft_names
from ckptconv.hf import folder as hf_folder
from ckptconv.pipeline.base import open_base
from ckptconv.pipeline.opening import MOST_NAMES_OFFERED, Input, Loaded
from ckptconv.pipeline.output import Output, folder_names
from ckptconv.pipeline.recipe import Layout, Recipe
from ckptconv.transforms import completeness, lora, names
from ckptconv.transforms.cast import cast
from ckptconv.writers.formats import HF


def plan_models(
    source: Input, wanted: str | None, recipe: Recipe, folders: Mapping[str, str] | None = None
) -> Output:
    """Plan the files of the `wanted` model, or of all. `folders` renames their sub-folders."""
    models, warnings = _chosen_models(source, wanted, recipe)
    if recipe.layout.is_one_file and len(models) > 1:
        raise _several_models(source, list(models))

    base = open_base(recipe.base, source.session)
    hub_id = base.hub_id if base else None
    output = Output(source, recipe.layout.format.name, warnings)
    if base:
        output.input_paths.append(base.path)
    for name, folder in folder_names(models).items():
        model = transformed(models[name], recipe, base, source)
        plans = _laid_out(model, recipe.layout, source.provenance(model, hub_id))
        output.add(name, model, plans, (folders or {}).get(folder, folder))
    return output


def _chosen_models(source: Input, wanted: str | None, recipe: Recipe) -> Loaded:
    """With --with-value, a model that has a value head counts as an actor and a critic."""
    if not recipe.with_value:
        return source.load_with_weights(wanted)

    # Here --model may name one of the two halves, which the checkpoint doesn't list.
    is_unsplit = list(source.checkpoint.models) == ["model"]
    models, warnings = source.load_with_weights(None if is_unsplit else wanted)
    first, *others = models.values()
    if not others and critic.has_value_head(first):
        halves = critic.split_value_head(first)
        models = {name: half for name, half in halves.items() if wanted in (None, "model", name)}
    if "critic" not in models and wanted != "actor":
        source.require_model("critic")
    if not models:
        raise _several_models(source, ["actor", "critic"])
    return Loaded(models, warnings)


def _several_models(source: Input, model_names: list[str]) -> UsageError:
    return UsageError(
        f"{source.label} holds several models ({listing(model_names, MOST_NAMES_OFFERED)}). "
        "Choose one with --model, or name a folder to get them all."
    )


def transformed(model: Model, recipe: Recipe, base: Base | None, source: Input) -> Model:
    """The model as it will be written. Its tensors are still only described."""
    naming, format = recipe.naming, recipe.layout.format
    if recipe.merge_lora:
        model = _merged(model, recipe, base)
    else:
        model = _selected(model, naming.include, naming.exclude, base)
        model = _unwrapped_if_needed(model, recipe, base)

    if format is HF and peft_names.has_lora(model.tensors):
        model = replace(model, absent={}, lacks_frozen=False)  # an adapter needs nothing frozen
    model = completeness.fill_from(model, base)
    model = completeness.require_whole(model, source.shards_beside, bool(naming.include))
    if naming.rename:
        model = names.rename(model, naming.rename)
    if recipe.dtype:
        model = cast(model, recipe.dtype)
    if format.prepare:
        model = format.prepare(model, base, recipe.lora_alpha)
    return model


def _merged(model: Model, recipe: Recipe, base: Base | None) -> Model:
    """Merge a LoRA adapter. A glob means the merged tensors, unless it excludes an adapter."""
    naming = recipe.naming
    other_adapters = [glob for glob in naming.exclude if _names_an_adapter(glob, model)]
    other_tensors = [glob for glob in naming.exclude if glob not in other_adapters]
    model = _selected(model, include=(), exclude=other_adapters, base=base)
    model = _unwrapped_if_needed(model, recipe, base)
    model = lora.merge(model, base, recipe.lora_alpha, recipe.dtype)
    return _selected(model, naming.include, other_tensors, base)


def _names_an_adapter(glob: str, model: Model) -> bool:
    """Whether a glob spells out the adapter whose factors it matches, as *.ref.* does."""
    for name in model.tensors:
        factor = peft_names.FACTOR.fullmatch(name)
        if factor and f".{factor['adapter']}." in glob and fnmatchcase(name, glob):
            return True
    return False


def _selected(
    model: Model, include: Sequence[str], exclude: Sequence[str], base: Base | None
) -> Model:
    if not include and not exclude:
        return model
    if not peft_names.has_lora(model.tensors):
        model = completeness.fill_from(model, base)  # so that the globs apply to frozen tensors too
    return names.select(model, include, exclude)


def _unwrapped_if_needed(model: Model, recipe: Recipe, base: Base | None) -> Model:
    """Remove `module.` and the like on request, and wherever names must be transformers' own."""
    wrappers = " and ".join(names.wrappers_in(model.tensors))
    if not wrappers:
        return model
    is_for_transformers = recipe.layout.format is HF and hf_folder.is_for_transformers(model, base)
    if recipe.naming.unwrap or recipe.merge_lora or is_for_transformers:
        return model.renamed(names.unwrapped).noted(f"removed {wrappers} from the names")
    return model.noted(f"the names have {wrappers} in them, which --unwrap removes")


def _laid_out(model: Model, layout: Layout, provenance: Provenance) -> list[FilePlan]:
    if layout.is_one_file:
        assert layout.format.plan_file is not None
        return [layout.format.plan_file(model, provenance)]
    return layout.format.plan_folder(model, provenance, layout.max_shard_size)
