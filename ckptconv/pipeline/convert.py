"""The steps that `convert` applies to each model, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ckptconv.core.dtypes import DType
from ckptconv.core.facts import Facts
from ckptconv.core.left_out import LeftOut, Reason, make_left_out
from ckptconv.core.model import Base, Model, PrepareOptions, Provenance
from ckptconv.core.plan import FilePlan
from ckptconv.errors import Suggestion, UnsupportedError, UsageError, format_names
from ckptconv.frameworks import registry
from ckptconv.hf import files as hf_files
from ckptconv.hf import quantization
from ckptconv.hf.config import find_config
from ckptconv.hf.folder import privacy
from ckptconv.hf.kinds import get_kind, is_language_model
from ckptconv.hf.matching import critic
from ckptconv.hf.quantized import dense
from ckptconv.peft import merge
from ckptconv.peft import names as peft_names
from ckptconv.pipeline import adapters, side_files, unused_flags
from ckptconv.pipeline.base import open_base, resolve_base
from ckptconv.pipeline.opening import MAX_NAMES_OFFERED, Input, Loaded
from ckptconv.pipeline.options import ConvertOptions, Layout
from ckptconv.pipeline.output import Output, assign_folder_names
from ckptconv.storage.tree import Folder
from ckptconv.transforms import completeness
from ckptconv.transforms import names as tensor_names
from ckptconv.transforms.average import average
from ckptconv.transforms.cast import cast
from ckptconv.warning_kinds import Warn, WarningText, make_no_effect_warning
from ckptconv.writers.formats import HF

_METADATA_UNSUPPORTED = Reason("metadata, which only a safetensors output keeps")

_Save = tuple[Input, Model]  # one model, with the checkpoint that it is from


@dataclass(frozen=True)
class Conversion:
    """The models of a checkpoint as they will be written. Their tensors stay lazy."""

    models: dict[str, Model]
    bases: dict[str, Base | None]  # by model: None unless a base of its type was given
    warnings: list[WarningText]
    kept: set[LeftOut]  # what the models lack, but their side files hold


def plan_models(
    source: Input,
    wanted: str | None,
    options: ConvertOptions,
    folders: Mapping[str, str] | None = None,
) -> Output:
    """Plan the files of the `wanted` model, or of all. `folders` renames their sub-folders."""
    base = open_base(options.base, source.session)
    conversion = convert_models(source, wanted, options, base)
    output = Output(source, options.layout.format.name, conversion.warnings)
    if base:
        output.input_paths.append(base.path)
    for name, folder in assign_folder_names(conversion.models).items():
        model, own_base = conversion.models[name], conversion.bases[name]
        provenance = source.provenance(model, own_base.hub_id if own_base else None)
        plans = _plan_files(model, options.layout, provenance)
        output.add(name, model, plans, (folders or {}).get(folder, folder))
    if base and not any(conversion.bases.values()):
        why = "it is of another type of model"
        output.general_warnings.append(make_no_effect_warning("--base", why))
    elif base:
        output.general_warnings += unused_flags.warn_unused_base(base, options, source.session)
    output.record_omissions(conversion.kept)
    return output


def convert_models(
    source: Input, wanted: str | None, options: ConvertOptions, base: Base | None
) -> Conversion:
    """Apply the options to the `wanted` model, or to all."""
    if options.layout.format is HF and wanted is None:
        _refuse_diffusers_pipeline(source)
    if options.merge_lora and (adapter := adapters.find_adapter_to_merge(source, wanted)):
        wanted, base = adapter, base or adapters.open_own_base(source)
    models, warnings = _load_requested_models(source, wanted, options, base)
    if options.layout.is_one_file and len(models) > 1:
        raise _make_several_models_error(source, list(models))

    facts = Facts(options.facts)
    bases = {name: resolve_base(model, base, options, facts) for name, model in models.items()}
    earlier = [_load_requested_models(save, wanted, options, base)[0] for save in source.earlier]
    written = {}
    for name, model in models.items():
        saves = _pick_saves(name, source.earlier, earlier)
        written[name] = transform_model(model, options, bases[name], source, facts, saves)
    tensor_names.require_matches(written.values(), "--include", options.naming.include)
    tensor_names.require_matches(written.values(), "--exclude", options.naming.exclude)
    written, kept = side_files.add_side_files(written, source, options)

    warnings += unused_flags.warn_unused_options(options, models.values())
    warnings += unused_flags.warn_unused_dtype(options, written.values())
    warnings += unused_flags.warn_unused_facts(facts)
    return Conversion(written, bases, warnings, kept)


def _refuse_diffusers_pipeline(source: Input) -> None:
    if isinstance(source.location, Folder) and hf_files.DIFFUSERS_PIPELINE in source.location.files:
        raise UnsupportedError(
            f"{source.label} is a diffusers pipeline, which is more than its models. Convert the "
            "folder of each component, such as unet, or write their weights with --to safetensors."
        )


def _load_requested_models(
    source: Input, wanted: str | None, options: ConvertOptions, base: Base | None
) -> Loaded:
    """Load the requested models.

    With --with-value, a model that has a value head is split into an actor and a critic.
    """
    if not options.with_value:
        return source.load_with_weights(wanted, base=base)

    # Here --model may name the actor or the critic, which the checkpoint doesn't list.
    is_unsplit = list(source.checkpoint.model_loaders) == ["model"]
    models, warnings = source.load_with_weights(None if is_unsplit else wanted, base=base)
    first, *others = models.values()
    if not others and critic.has_value_head(first):
        return _split_actor_critic(source, first, wanted), warnings
    if wanted == "actor":
        source.require_model("actor")
        warnings.append(make_no_effect_warning("--with-value", "only the actor is asked for"))
    elif "critic" not in models:
        source.require_model("critic")
        warnings.append(make_no_effect_warning("--with-value", f"only {wanted} is asked for"))
    return models, warnings


def _split_actor_critic(source: Input, model: Model, wanted: str | None) -> dict[str, Model]:
    """Split a model with a value head into an actor and a critic. Return both, or `wanted`."""
    halves = critic.split_value_head(model)
    if wanted in (None, "model"):
        return halves
    if wanted not in halves:
        raise _make_several_models_error(source, list(halves))
    dropped = [name for name in model.tensors if name not in halves[wanted].tensors]
    reason = Reason(f"not part of the {wanted}", is_warning=False)
    return {wanted: halves[wanted].with_left_out(make_left_out(dropped, "tensor", reason))}


def _make_several_models_error(source: Input, model_names: list[str]) -> UsageError:
    return UsageError(
        f"{source.label} holds several models ({format_names(model_names, MAX_NAMES_OFFERED)}).",
        [Suggestion("Name a folder to get them all, or choose one:", ["--model", model_names[0]])],
    )


def _pick_saves(name: str, sources: Sequence[Input], loaded: list[dict[str, Model]]) -> list[_Save]:
    """Return one model of each of the checkpoints that are averaged."""
    saves = []
    for source, models in zip(sources, loaded, strict=True):
        if name not in models:
            raise UsageError(f"{source.label} has saves without {name}. Give --average fewer.")
        saves.append((source, models[name]))
    return saves


def transform_model(
    model: Model,
    options: ConvertOptions,
    base: Base | None,
    source: Input,
    facts: Facts,
    earlier: Sequence[_Save] = (),
) -> Model:
    """Return the model as it will be written, averaged with any `earlier` saves of it."""
    format = options.layout.format
    model, dtype = _gather_weights(model, options, base, source, facts)
    if earlier:
        others = [_gather_weights(one, options, base, saved, facts)[0] for saved, one in earlier]
        model = side_files.average_side_files([*others, model])
        model = average([*others, model], is_cast_later=dtype is not None)
    if options.naming.rename:
        model = tensor_names.rename(model, options.naming.rename)
    if not format.keeps_metadata:
        model = drop_metadata(model)
    metadata = {key: privacy.clean_text(text) for key, text in model.metadata.items()}
    model = replace(model, metadata=metadata)
    model = format.prepare(model, PrepareOptions(base, options.lora_alpha, dtype, facts))
    if format.store:
        return format.store(model, dtype)
    return cast(model, dtype) if dtype else model


def _gather_weights(
    model: Model, options: ConvertOptions, base: Base | None, source: Input, facts: Facts
) -> tuple[Model, DType | None]:
    """Return the whole model, merged and dequantized as asked, and any dtype to cast it to."""
    naming, format = options.naming, options.layout.format
    dtype = options.dtype
    if model.gguf_fields is not None:
        raise UnsupportedError(
            f"{model.label} is GGUF, which can be inspected and compared, but not converted. "
            "Convert the checkpoint that it was made from."
        )
    if model.needs_config:
        model = model.with_warnings(Warn.PADDED_VOCABULARY(model=model.label))
    model = completeness.require_no_assumptions(model, base, facts)
    if options.merge_lora:
        prepare_options = PrepareOptions(base, options.lora_alpha, dtype, facts)
        model, dtype = _merge_lora(model, source, options, prepare_options)
    else:
        model = _select_tensors(model, naming.include, naming.exclude, base)
        model = _unwrap_if_needed(model, options, base)
        completeness.require_readable(model)
        if format.is_transformers_aware:
            model = _translate_names(model, options, base, facts)

    if format.is_transformers_aware and get_kind(model) == "adapter":
        model = model.as_complete()  # an adapter needs no frozen weights
    model = completeness.fill_from_base(model, base)
    has_include = bool(naming.include)
    model = completeness.require_complete(model, base, source.list_sibling_shards, has_include)
    if dtype and quantization.is_quantized(model.tensors):
        model = dense.dequantize(model, find_config(model, base))
    return model, dtype


def drop_metadata(model: Model) -> Model:
    """Drop the input's metadata and record it as left out, for an output that can't store it."""
    left_out = make_left_out(model.metadata, "entry", _METADATA_UNSUPPORTED)
    return replace(model, metadata={}).with_left_out(left_out)


def _merge_lora(
    model: Model, source: Input, options: ConvertOptions, prepare_options: PrepareOptions
) -> tuple[Model, DType | None]:
    """Merge a LoRA adapter. Globs apply to the merged tensors, unless they exclude an adapter."""
    naming, base = options.naming, prepare_options.base
    adapter_globs = [glob for glob in naming.exclude if _is_adapter_glob(glob, model)]
    tensor_globs = [glob for glob in naming.exclude if glob not in adapter_globs]
    model = _select_tensors(model, include=(), exclude=adapter_globs, base=base)
    model = _unwrap_if_needed(model, options, base)
    completeness.require_readable(model)
    model = _translate_names(model, options, base, prepare_options.facts)
    keep_base_names = not options.layout.format.is_transformers_aware
    merged, dtype = merge.merge(model, prepare_options, keep_base_names)
    if parts := adapters.find_trained_parts(source, model, base, prepare_options.facts):
        names = set(merged.tensors)
        merged, dtype = merge.merge(model.with_tensors(parts), prepare_options, keep_base_names)
        if unknown := sorted(set(merged.tensors) - names):
            raise UsageError(
                f"{model.label}: the base has no {format_names(unknown)}, which a file beside the "
                "adapter holds. Save those tensors under their names in the whole model."
            )
    return _select_tensors(merged, naming.include, tensor_globs, base), dtype


def _translate_names(
    model: Model, options: ConvertOptions, base: Base | None, facts: Facts
) -> Model:
    """Give a model transformers' names and row order, if it has a trainer's own."""
    translate = registry.find_translator(model.tensors)
    config = find_config(model, base) if translate else None
    # Custom code has names of its own too, and so do the files of a few of transformers' types.
    is_as_saved = config and (config.is_custom or config.was_saved_with(model))
    if translate is None or is_as_saved:
        return model
    translated = translate(model, base)
    if options.naming.rename and not options.merge_lora and translated is not model:
        raise UsageError(
            f"{model.label} has its trainer's own layout, which takes more than renaming.",
            [Suggestion("ckptconv converts it by itself:", without=["--rename"])],
        )
    return completeness.require_no_assumptions(translated, base, facts)


def _is_adapter_glob(glob: str, model: Model) -> bool:
    """Return whether a glob matches LoRA factors and names their adapter, as *.ref.* does."""
    for name in model.tensors:
        factor = peft_names.FACTOR.fullmatch(name)
        if factor and f".{factor['adapter']}." in glob and fnmatchcase(name, glob):
            return True
    return False


def _select_tensors(
    model: Model, include: Sequence[str], exclude: Sequence[str], base: Base | None
) -> Model:
    if not include and not exclude:
        return model
    if get_kind(model) != "adapter":
        # Fill it first, so that the globs apply to frozen tensors too.
        model = completeness.fill_from_base(model, base)
    # Decide this first, so that tensors dropped by the globs aren't mistaken for unsaved ones.
    if model.frozen == "unknown" and not completeness.find_missing(model, base):
        model = replace(model, frozen="saved")
    return tensor_names.select(model, include, exclude)


def _unwrap_if_needed(model: Model, options: ConvertOptions, base: Base | None) -> Model:
    """Remove wrappers such as `module.` on request, or where transformers' names are required."""
    wrappers = " and ".join(tensor_names.find_wrappers(model.tensors))
    if not wrappers:
        return model
    has_config = base is not None and hf_files.has_model_type(base.assets)
    is_transformers_model = is_language_model(model) or has_config
    is_for_transformers = options.layout.format.is_transformers_aware and is_transformers_model
    if options.naming.unwrap or options.merge_lora or is_for_transformers:
        unwrapped = model.renamed(tensor_names.strip_wrappers)
        return unwrapped.with_notes(f"removed {wrappers} from the names")
    return model.with_notes(f"the names have {wrappers} in them, which --unwrap removes")


def _plan_files(model: Model, layout: Layout, provenance: Provenance) -> list[FilePlan]:
    if layout.is_one_file:
        assert layout.format.plan_file is not None
        return [layout.format.plan_file(model, provenance)]
    return layout.format.plan_folder(model, provenance, layout.max_shard_size)
