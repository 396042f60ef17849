"""Conversion of a PEFT model to the adapter folder that PeftModel.from_pretrained opens."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ckptconv.core.left_out import Reason
from ckptconv.core.model import Base, Model, PrepareOptions
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.errors import UnsupportedError, UsageError
from ckptconv.formats.records import get_fields
from ckptconv.hf import files as hf_files
from ckptconv.hf import quantization, tokenizer
from ckptconv.hf.config import find_config
from ckptconv.hf.folder import assets
from ckptconv.hf.folder.prepare import remove_wrapper
from ckptconv.hf.matching import base_views, class_match, ties
from ckptconv.peft import names as peft_names
from ckptconv.peft import trained as peft_trained
from ckptconv.peft.adapter import Adapter, parse_adapter
from ckptconv.peft.names import PREFIX, get_module_name, list_model_tensors, strip_peft_name
from ckptconv.peft.settings import LoraSettings, read_lora_settings
from ckptconv.peft.targets import FUSED_GATE_AND_UP, Target, Targets

_FROZEN = Reason("frozen, and so in the base model", is_warning=False)
_TASK_BY_ROLE = {"critic": "SEQ_CLS", "actor": "CAUSAL_LM"}


def prepare_adapter(model: Model, preparation: PrepareOptions) -> Model:
    """Return the adapter's tensors under their saved names, with its config and a tokenizer."""
    model, config = extract_adapter(model, preparation)
    base = preparation.base
    if base and base.hub_id:
        config["base_model_name_or_path"] = base.hub_id

    files = assets.collect_unchanged_files(model, base=None)
    files |= tokenizer.collect_tokenizer_files(model, base)
    files[hf_files.ADAPTER_CONFIG] = hf_files.make_json_file(config)
    model = replace(model, assets=files)
    return model.with_notes("this is an adapter; --merge-lora gives a whole model")


def extract_adapter(model: Model, preparation: PrepareOptions) -> tuple[Model, dict[str, Any]]:
    """Return the tensors that PEFT would save, under those names, and their config."""
    model = remove_peft_wrapper(model)
    settings = read_lora_settings(model, preparation)
    config = dict(settings.values)
    if config.get("alpha_pattern", {}) is None:
        del config["alpha_pattern"]
        config |= _make_doubled_alphas(settings)
    names = model.tensors
    factors = map(peft_names.FACTOR.fullmatch, names)
    is_in_memory = any(factor and factor["adapter"] for factor in factors)
    if is_in_memory or not settings.is_complete:
        model, config = _keep_trained(model, preparation, settings, config)
    elif any(".default" in name for name in names):
        raise UnsupportedError(
            f"{model.label} is a {config['peft_type']} adapter inside a whole model, and only LoRA "
            "can be taken out. Write it as it is with --to safetensors."
        )
    if peft_names.has_lora(model.tensors):  # without the prefix, an adapter loads and does nothing
        model = model.renamed(
            lambda name: name if name.startswith("base_model.") else PREFIX + name
        )
    return model, config


def remove_peft_wrapper(model: Model) -> Model:
    return remove_wrapper(model, peft_names.find_wrapper_prefix(model.tensors))


def _keep_trained(
    model: Model, preparation: PrepareOptions, settings: LoraSettings, recorded: dict[str, Any]
) -> tuple[Model, dict[str, Any]]:
    """Keep only the trained tensors, and build their config. ZeRO and FSDP save the whole model."""
    adapter = parse_adapter(model)
    if not adapter.factors:
        raise UnsupportedError(
            f"{model.label} is a PEFT model with no LoRA in it, and only LoRA can be taken "
            "out. Write it as it is with --to safetensors."
        )
    if adapter.token_rows and settings.values.get("trainable_token_indices") is None:
        raise settings.make_token_indices_error(min(adapter.token_rows))
    config = _infer_config(model, preparation.base, adapter, settings) | recorded
    if not adapter.is_in_memory:
        return model, config

    trained = peft_trained.find_trained(model, adapter, settings, preparation)
    tied = _find_tied(model, trained, preparation.base, settings)
    model, trained = model.with_tensors(tied), [*trained, *tied]
    config |= _infer_modules_to_save(trained, settings)
    kept = set(trained)
    frozen = [name for name in list_model_tensors(model.tensors) if name not in kept]
    model = model.as_complete().without(frozen, _FROZEN)
    return model.renamed(peft_names.to_saved_name), config


def _find_tied(
    model: Model, trained: Collection[str], base: Base | None, settings: LoraSettings
) -> dict[str, Tensor]:
    """Return the other side of each tie that was trained in place. PEFT saves the two apart."""
    specs = class_match.list_candidate_specs(find_config(model, base), settings.preferred_class)
    by_plain_name = {strip_peft_name(name): name for name in trained}
    has_new_head = any(name.partition(".")[0] in peft_trained.HEADS for name in by_plain_name)
    if not specs or has_new_head:
        return {}
    saved = set(map(strip_peft_name, model.tensors))
    tied = {}
    for pair in ties.map_owners(specs[0]).items():
        for side, other_side in (pair, pair[::-1]):
            is_in_place = by_plain_name.get(side) == PREFIX + side
            if is_in_place and other_side not in saved:
                tied[PREFIX + other_side] = model.tensors[PREFIX + side]
    return tied


def _make_doubled_alphas(settings: LoraSettings) -> dict[str, Any]:
    """Return the alpha_pattern for fused gate_up_proj, where PEFT doubles both rank and alpha."""
    ranks, default_rank = get_fields(settings.values.get("rank_pattern")), settings.values.get("r")
    fused = [key for key in ranks if FUSED_GATE_AND_UP in key]
    doubled = [key for key in fused if type(default_rank) is int and ranks[key] == 2 * default_rank]
    return {"alpha_pattern": dict.fromkeys(doubled, 2 * settings.alpha)} if doubled else {}


def _infer_modules_to_save(trained: Collection[str], settings: LoraSettings) -> dict[str, Any]:
    """Return the settings that make PEFT load these tensors along with the factors."""
    modules = {name: get_module_name(name) for name in trained}
    saved_modules = {module for name, module in modules.items() if not name.endswith(".bias")}
    to_save = settings.names("modules_to_save")
    for module in sorted(saved_modules):
        if not settings.is_listed_in("modules_to_save", module):
            to_save.append(module)
    config: dict[str, Any] = {"modules_to_save": to_save or None}
    has_loose_biases = not saved_modules.issuperset(modules.values())
    if has_loose_biases and settings.values.get("bias", "none") == "none":
        config["bias"] = "all"
    if "task_type" not in settings.values and not saved_modules.isdisjoint(peft_trained.HEADS):
        config["task_type"] = "SEQ_CLS"
    return config


def _infer_config(
    model: Model, base: Base | None, adapter: Adapter, settings: LoraSettings
) -> dict[str, Any]:
    """Return the config that the weights imply, for whatever the checkpoint doesn't record."""
    shapes = _find_weight_shapes(model, base, adapter)
    targets = Targets(adapter.factors, shapes, settings, spec=None)
    modules = [target.factors.module for target in targets.all if target.is_layer_weight]
    parameters = [target for target in targets.all if not target.is_layer_weight]
    rank = targets.usual_rank or targets.all[0].rank
    of_other_rank = [target for target in targets.all if target.rank != rank]
    rank_pattern = {_get_pattern_key(target): target.rank for target in of_other_rank}
    doubled = [target.name for target in parameters if targets.has_doubled_rank(target)]
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_BY_ROLE.get(model.role or ""),
        "r": rank,
        "rank_pattern": rank_pattern,
        "alpha_pattern": dict.fromkeys(doubled, 2 * settings.alpha),
        "target_modules": _shorten_target_modules(modules, model),
        "bias": "none",
        "inference_mode": True,
    }
    if parameters:
        config["target_parameters"] = sorted(target.name for target in parameters)
    if any(pair.magnitude for pair in adapter.factors):
        config["use_dora"] = True
    return config


def _get_pattern_key(target: Target) -> str:
    """Return the key that rank_pattern and alpha_pattern use for a target."""
    return target.factors.module if target.is_layer_weight else target.name


def _find_weight_shapes(model: Model, base: Base | None, adapter: Adapter) -> dict[str, Shape]:
    """Return the shapes of the adapted weights. Only those of fused experts must be looked up."""
    own = {name: model.tensors[name] for name in list_model_tensors(model.tensors)}
    quantized = set(quantization.list_int_quantized(own))
    weights = {strip_peft_name(name): t for name, t in own.items() if name not in quantized}
    expert_modules = list(filter(_holds_experts, adapter.modules))
    if base and not base_views.has_every_module(weights, expert_modules):
        view = base_views.find_best_view(
            base.tensors(), find_config(model, base), weights, expert_modules
        )
        weights = view.tensors | weights

    shapes = {name: tensor.shape for name, tensor in weights.items()}
    modules = {name.rpartition(".")[0] for name in weights}
    for pair in adapter.factors:
        if not _holds_experts(pair.module):
            shapes[f"{pair.module}.weight"] = (pair.b.shape[0], *pair.a.shape[1:])
        elif pair.module not in modules:
            raise UsageError(
                f"{model.label} adapts the parameters of {pair.module}, and doesn't say which. "
                "Pass --base with the model that training started from."
            )
    return shapes


def _holds_experts(module: str) -> bool:
    return module.endswith("experts")


def _shorten_target_modules(adapted: Collection[str], model: Model) -> list[str]:
    """Return last segments, such as q_proj, if all modules that end so are adapted, else paths."""
    modules = set(map(get_module_name, list_model_tensors(model.tensors)))
    endings = {module.rpartition(".")[2] for module in adapted}
    alike = {module for module in modules if module.rpartition(".")[2] in endings}
    return sorted(endings if modules and alike.issubset(adapted) else adapted)
