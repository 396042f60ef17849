"""The weights that LoRA is merged into, taken from the checkpoint itself or from the base."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ckptconv.core import dtypes, stacking
from ckptconv.core.left_out import Reason, make_left_out
from ckptconv.core.model import Base, Model, PrepareOptions
from ckptconv.core.tensor import Tensor
from ckptconv.errors import Suggestion, UsageError, format_names
from ckptconv.hf import quantization
from ckptconv.hf.advice import SUGGEST_BASE
from ckptconv.hf.catalogue.model_spec import ModelSpec
from ckptconv.hf.catalogue.rules import Rule
from ckptconv.hf.config import Config, find_config
from ckptconv.hf.matching import base_views, identify, ties
from ckptconv.hf.matching.base_views import BaseView
from ckptconv.hf.matching.critic import LANGUAGE_HEAD
from ckptconv.hf.quantized import dense, four_bit
from ckptconv.hf.quantized.four_bit import FourBitWeight
from ckptconv.peft import names as peft_names
from ckptconv.peft.adapter import Adapter
from ckptconv.peft.names import list_model_tensors, strip_peft_name
from ckptconv.peft.settings import LoraSettings, make_variant_error, read_recorded_base

_SEQUENCE_CLASSIFIER = "AutoModelForSequenceClassification"
_TOKEN_CLASSIFIER = "AutoModelForTokenClassification"
_OUTPUT_BIAS = "final_logits_bias"
_QUANTIZED = Reason("quantized; the base's weights are used instead", is_warning=False)
_SUPERSEDED = Reason("replaced by their trained copies", is_warning=False)
_UNUSED_IN_BASE = Reason("in the base, but no part of the model that was adapted", is_warning=False)


@dataclass(frozen=True)
class UnmergedModel:
    """A whole model under its non-PEFT names, before the adapter's updates are added."""

    model: Model  # the adapter's model, with a record of the tensors that were left out
    tensors: dict[str, Tensor]
    spec: ModelSpec | None
    architecture: str | None  # the class that was adapted, or the Auto class of its task
    has_base_names: bool  # the base's files use the same module names as the adapter
    rules_used: Collection[Rule] | None  # to load the base's weights, if they were needed
    compute_dtype: dtypes.DType  # by the config
    was_float8: bool
    four_bit_weights: Collection[FourBitWeight]  # those of `tensors` that are stored so

    def tied_to(self, name: str) -> list[str]:
        """Return a tensor's other names: by the class's ties, or else by what the base shares."""
        tensors = self.tensors
        if self.spec is None:
            return [other for other in tensors if other != name and tensors[other] is tensors[name]]
        owners = ties.map_owners(self.spec)
        owner = owners.get(name, name)
        group = [owner, *(other for other in owners if owners[other] == owner)]
        return [other for other in group if other != name and other in tensors]


def collect_base_weights(
    model: Model, adapter: Adapter, settings: LoraSettings, preparation: PrepareOptions
) -> UnmergedModel:
    base = preparation.base
    config = find_config(model, base)
    coded = four_bit.find_weights(model.tensors, model.label, config)  # of a QLoRA state dict
    stored = base.tensors() if base and coded else {}
    wants_dense_model = bool(stored) and not quantization.is_quantized(stored)
    four_bit_weights = [] if wants_dense_model else list(coded.values())
    model = dense.replace_codes(model, coded)
    quantized = list_model_tensors(quantization.list_int_quantized(model.tensors))
    was_float8 = bool(quantization.find_float8_scales(model.tensors))
    model = dense.dequantize(_drop_originals(model.without(quantized, _QUANTIZED)), config)
    own = {strip_peft_name(name): model.tensors[name] for name in list_model_tensors(model.tensors)}

    is_complete = adapter.is_in_memory and not (quantized or model.lacks_weights)
    base_tensors: Mapping[str, Tensor] = {}
    if not is_complete or not base_views.has_every_module(own, adapter.modules):
        settings.require_unchanged_base()
        base_tensors, four_bit_weights = _load_dense_base(base, model, adapter)
        was_float8 |= base is not None and bool(quantization.find_float8_scales(base.tensors()))
    architecture = settings.preferred_class or preparation.facts.get("architecture")
    view = base_views.find_best_view(base_tensors, config, own, adapter.modules, architecture)
    _drop_replaced_head(view, own, model)
    if base_tensors and not architecture and model.role != "critic":
        _require_one_classifier(view, base_tensors, own, model, config)
    _require_all_weights(view.tensors | own, model, adapter, base)

    tensors = view.tensors | _propagate_to_ties(_select_untrained(own, model, settings), view) | own
    tensors |= _resize_output_bias(tensors, own)
    spec = view.spec
    is_certain = spec is not None and all(map(spec.has, own))
    return UnmergedModel(
        model=model.with_left_out(make_left_out(view.unused, "tensor", _UNUSED_IN_BASE)),
        tensors=tensors,
        spec=spec,
        architecture=architecture if is_certain else None,
        has_base_names=base_views.has_every_module(base_tensors, adapter.modules),
        rules_used=view.rules_used if base_tensors else None,
        compute_dtype=dense.get_compute_dtype(config),
        was_float8=was_float8,
        four_bit_weights=four_bit_weights,
    )


def _list_saved_copies(model: Model) -> set[str]:
    """Return the plain names of the tensors that PEFT copied for modules_to_save."""
    return {strip_peft_name(name) for name in model.tensors if peft_names.SAVED_COPY.search(name)}


def _drop_originals(model: Model) -> Model:
    """Drop the untrained original of each module in modules_to_save."""
    copies = _list_saved_copies(model)
    originals = [name for name in model.tensors if peft_names.ORIGINAL in name]
    superseded = [name for name in originals if strip_peft_name(name) in copies]
    return model.without(superseded, _SUPERSEDED)


def _load_dense_base(
    base: Base | None, model: Model, adapter: Adapter
) -> tuple[Mapping[str, Tensor], list[FourBitWeight]]:
    if base is None or not base.tensors():
        missing = [f"{module}.weight" for module in adapter.modules]
        raise _make_missing_base_error(model, base, missing)
    tensors, four_bit_weights = dense.dequantize_base(base)
    if quantized := quantization.list_int_quantized(tensors):
        raise make_variant_error(model.label, f"a quantized base, which has {quantized[0]}")
    return tensors, four_bit_weights


def _drop_replaced_head(view: BaseView, own: Collection[str], model: Model) -> None:
    """Remove the base's language head from the view, if the model has a head of its own."""
    if model.role == "critic" or (view.spec is None and "score.weight" in own):
        for name in list(filter(LANGUAGE_HEAD.fullmatch, view.tensors)):
            del view.tensors[name]


def _require_one_classifier(
    view: BaseView,
    base_tensors: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
    model: Model,
    config: Config | None,
) -> None:
    """Raise if only the base's pooler makes the adapter's head one for sequences, not tokens."""
    chosen = view.spec
    if not chosen or _SEQUENCE_CLASSIFIER not in chosen.model_class.auto:
        return
    other = base_views.find_best_view(base_tensors, config, own, (), _TOKEN_CLASSIFIER).spec
    if not other or _TOKEN_CLASSIFIER not in other.model_class.auto:
        return
    tensor_specs = map(other.tensor_spec, own)
    if all(tensor_spec and not tensor_spec.is_standalone_only for tensor_spec in tensor_specs):
        raise identify.make_ambiguous_class_error(model, [chosen.name, other.name])


def _require_all_weights(
    tensors: Collection[str], model: Model, adapter: Adapter, base: Base | None
) -> None:
    modules = {name.rpartition(".")[0] for name in tensors}
    missing = [f"{module}.weight" for module in adapter.modules if module not in modules]
    unsaved = [strip_peft_name(name) for name in model.absent]
    if missing := missing + [name for name in unsaved if name not in tensors]:
        raise _make_missing_base_error(model, base, missing)


def _make_missing_base_error(model: Model, base: Base | None, missing: list[str]) -> UsageError:
    lacks = f"{base.label} lacks" if base else f"{model.label} doesn't hold"
    problem = f"{lacks} the weights that the adapter changes ({format_names(missing, 3)})."
    suggestion = SUGGEST_BASE
    if (recorded := read_recorded_base(model)) and not base:
        purpose = "Name the base, which its adapter_config.json says is:"
        suggestion = Suggestion(purpose, ["--base", recorded])
    return UsageError(problem, [suggestion])


def _select_untrained(
    own: Mapping[str, Tensor], model: Model, settings: LoraSettings
) -> dict[str, Tensor]:
    """Return the tensors outside modules_to_save. PEFT copies those modules, which unties them."""
    copies = _list_saved_copies(model)
    return {
        name: tensor
        for name, tensor in own.items()
        if name not in copies and not settings.is_in_saved_module(name)
    }


def _propagate_to_ties(untrained: Mapping[str, Tensor], view: BaseView) -> dict[str, Tensor]:
    """Give tied names the adapter's tensor, so a resized embedding replaces its tied head too."""
    if view.spec is None:
        return {}
    shared = {}
    for name, owner in ties.map_owners(view.spec).items():
        if owner in untrained:
            shared[name] = untrained[owner]
        elif name in untrained:
            shared[owner] = untrained[name]
    return shared


def _resize_output_bias(tensors: Mapping[str, Tensor], own: Collection[str]) -> dict[str, Tensor]:
    """Pad final_logits_bias with zeros for added tokens, as BART does. PEFT doesn't save it."""
    bias, head = tensors.get(_OUTPUT_BIAS), tensors.get("lm_head.weight")
    if not bias or not head or _OUTPUT_BIAS in own or len(bias.shape) != 2 or not head.shape:
        return {}
    added = head.shape[0] - bias.shape[1]
    if added <= 0:
        return {}
    zeros = stacking.zeros_like(bias, (bias.shape[0], added))
    return {_OUTPUT_BIAS: stacking.concatenate([bias, zeros], axis=1)}
