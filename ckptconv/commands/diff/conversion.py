"""Brings one side to the form of the other, by the code of `convert` or of `extract-policy`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptconv.commands.diff.sides import Side, narrow_choice
from ckptconv.core.model import Base, Model, PrepareOptions
from ckptconv.hf import files as hf_files
from ckptconv.hf.folder.assets import finalize_config
from ckptconv.hf.folder.loading import restore_tied_names
from ckptconv.hf.tokenizer import has_tokenizer
from ckptconv.pipeline.base import open_base
from ckptconv.pipeline.convert import convert_models
from ckptconv.pipeline.opening import Input
from ckptconv.pipeline.options import DEFAULT_SHARD_SIZE, ConvertOptions, parse_convert_options
from ckptconv.pipeline.policies.extract import plan_policies
from ckptconv.pipeline.policies.options import PolicyOptions, parse_policy_options
from ckptconv.storage.tree import Folder
from ckptconv.writers.formats import GGUF, HF, SAFETENSORS, OutputFormat


@dataclass(frozen=True)
class Recipe:
    """The flags that say how one side was made from the other."""

    wanted: str | None  # --model
    options: ConvertOptions
    policy_options: PolicyOptions
    base: Base | None

    @property
    def changes_tensors(self) -> bool:
        return self.options != ConvertOptions(self.options.layout)


def parse_recipe(arguments: Mapping[str, Any], output: Side) -> Recipe:
    """Validate convert's flags, for the format that `output` is in."""
    policy_options, facts = parse_policy_options(arguments)
    to = arguments["to"] or find_format(output).name
    layout = {"to": to, "max_shard_size": DEFAULT_SHARD_SIZE}  # shards make no difference
    options = parse_convert_options("", {**arguments, **layout, "settings": facts})
    base = open_base(options.base, output.source.session)
    return Recipe(arguments["model"], options, policy_options, base)


def find_format(side: Side) -> OutputFormat:
    """Return the output format that a side is in. Any bare state dict counts as safetensors."""
    if side.first.gguf_fields is not None:
        return GGUF
    is_folder = isinstance(side.source.location, Folder)
    has_config = not side.first.assets.keys().isdisjoint([hf_files.CONFIG, hf_files.ADAPTER_CONFIG])
    return HF if is_folder and has_config else SAFETENSORS


def convert_side(source: Input, recipe: Recipe, output: Side) -> Side:
    """Return the models as `convert` would write them."""
    options, base = recipe.options, recipe.base or lend_base(recipe, output)
    wanted = recipe.wanted if options.with_value else narrow_choice(source, recipe.wanted)
    if options.layout.format is GGUF and base is None:
        network_only = replace(GGUF, prepare=_prepare_gguf)
        options = replace(options, layout=replace(options.layout, format=network_only))
    conversion = convert_models(source, wanted, options, base)
    models = conversion.models
    if options.layout.format is HF:
        models = {name: _read_back_folder(model) for name, model in models.items()}
    return Side(source, models, conversion.warnings, conversion.kept)


def lend_base(recipe: Recipe, output: Side) -> Base | None:
    """Return the output's config and tokenizer as a base, if no other was given.

    It has no weights, since those would then be compared with themselves.
    """
    model, options = output.first, recipe.options
    is_needed = options.layout.format is HF and not options.merge_lora and recipe.base is None
    if is_needed and hf_files.has_model_type(model.assets):
        return Base(model.label, path="", assets=model.assets, tensors=dict)
    return None


def _prepare_gguf(model: Model, options: PrepareOptions) -> Model:
    """Prepare as for GGUF, but without a tokenizer if the model has none."""
    from ckptconv.gguf import model as gguf_model  # needs the gguf extra, as reading the file did

    prepare = gguf_model.prepare if has_tokenizer(model.assets) else gguf_model.prepare_network
    return prepare(model, options)


def _read_back_folder(model: Model) -> Model:
    """Return the model as it would be after writing its folder and reading that."""
    model = finalize_config(model)
    is_adapter = hf_files.CONFIG not in model.assets
    return model if is_adapter else model.with_tensors(restore_tied_names(model).tensors)


def extract_side(source: Input, recipe: Recipe, output: Side) -> Side:
    """Return the policies as `extract-policy` would write them, with `output`'s parts."""
    from ckptconv.policy.folder.loading import read_spec  # this imports NumPy

    spec = read_spec(output.first)
    has_network = bool(spec.get("stages", {}).get("network") or spec.get("exported"))
    policy_options = replace(recipe.policy_options, weights_only=not has_network)
    options = ConvertOptions(with_value=bool(spec.get("value")), facts=recipe.options.facts)
    planned = plan_policies(source, narrow_choice(source, recipe.wanted), policy_options, options)
    models = dict(planned.models)
    for name, program in planned.programs.items():
        models[name] = models[name].with_tensors(program.tensors)
    return Side(source, models, planned.general_warnings, (), planned.programs, is_extracted=True)
