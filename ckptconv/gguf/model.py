"""The steps from a training state dict to the tensors and fields of a GGUF file."""

from __future__ import annotations

from dataclasses import replace

from gguf import Keys

from ckptconv.core import dtypes
from ckptconv.core.arithmetic import as_dtype
from ckptconv.core.left_out import Reason
from ckptconv.core.model import Model, PrepareOptions
from ckptconv.core.tensor import Tensor
from ckptconv.errors import Suggestion, UsageError, format_names
from ckptconv.formats.gguf.blocks import Q8_WIDTH, BlockQuantized, as_q8_0
from ckptconv.gguf import names as gguf_names
from ckptconv.gguf.adapter import convert_adapter
from ckptconv.gguf.architectures import ARCHITECTURES, Architecture
from ckptconv.gguf.errors import USE_TRANSFORMERS_ADVICE, make_gguf_error
from ckptconv.gguf.families import read_options
from ckptconv.gguf.options import ModelOptions
from ckptconv.gguf.rearranging import Heads
from ckptconv.gguf.settings import network, usage
from ckptconv.gguf.tokenizer.fields import add_tokenizer_fields
from ckptconv.hf import files as hf_files
from ckptconv.hf import quantization
from ckptconv.hf.advice import SUGGEST_BASE
from ckptconv.hf.config import Config, find_config
from ckptconv.hf.folder import prepare as hf_prepare
from ckptconv.hf.kinds import get_kind, is_language_model
from ckptconv.hf.matching import ties
from ckptconv.hf.matching.identify import identify
from ckptconv.hf.quantized import dense, four_bit
from ckptconv.hf.quantized.coded import Mxfp4Experts
from ckptconv.peft.folder import extract_adapter

_TIED = Reason("tied; llama.cpp uses the embedding", is_warning=False)
_VALUE_HEAD = Reason("a value head, which llama.cpp cannot run")
_DRAFT = Reason("for multi-token prediction, which only drafts", is_warning=False)
_GENERATIVE_AUTO_CLASSES = {"AutoModelForCausalLM", "AutoModelForImageTextToText"}
_USE_ACTOR_ADVICE = "Only a model that generates text can be; of an RLHF run, pass --model actor."
_NEVER_QUANTIZED = "per_layer_model_proj.weight"  # by llama-quantize
_SUPPORTED_DTYPES = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)


def prepare(model: Model, preparation: PrepareOptions) -> Model:
    """Return the model with llama.cpp's names and fields. `cast_matrices` sets the final dtype."""
    prepared = prepare_network(model, preparation)
    if get_kind(model) == "adapter":
        return prepared
    return add_tokenizer_fields(prepared, _read_options(model, preparation), preparation.base)


def prepare_network(model: Model, preparation: PrepareOptions) -> Model:
    """Do as `prepare` does, but for the tokenizer."""
    options = _read_options(model, preparation)
    network.require_assumed_options(options)
    model = model.without(model.tensors.keys() & hf_files.VALUE_HEAD_TENSORS, _VALUE_HEAD)
    if get_kind(model) == "adapter":
        model = gguf_names.drop_vision(extract_adapter(model, preparation)[0])
        return convert_adapter(model, options, preparation)

    model = _require_dense_weights(_drop_draft_layers(model, options), options.whole_config)
    pooling = usage.find_pooling(model, preparation.base)
    model = _load_as_class(model, options.whole_config, preparation, is_pooled=pooling is not None)
    architecture = ARCHITECTURES[options.family.architecture]
    model = _translate_names(model, architecture, network.get_head_counts(options))
    model = network.add_network_fields(_resolve_output_layer(model, architecture), options)
    fields = {**(model.gguf_fields or {}), **usage.make_sampling_fields(model, preparation.base)}
    if pooling is not None:
        fields[Keys.LLM.POOLING_TYPE.format(arch=options.family.architecture)] = int(pooling)
    if options.whole_config.is_custom:
        model = model.with_notes("followed transformers' own class, and not the code in auto_map")
    return replace(model, gguf_fields=fields)


def _read_options(model: Model, preparation: PrepareOptions) -> ModelOptions:
    """Return the model's options. Raise if this kind of model cannot be written as GGUF."""
    label = model.label
    if model.role == "critic":
        raise make_gguf_error(label, "it is a critic", _USE_ACTOR_ADVICE)
    if config := find_config(model, preparation.base):
        return read_options(config, label)
    if not is_language_model(model):
        advice = "Name a .pt or .safetensors file, or a folder."
        raise make_gguf_error(label, "it is not a transformers language model", advice)
    problem = f"{label} has no config.json, which GGUF's settings come from."
    raise UsageError(problem, [SUGGEST_BASE])


def _require_dense_weights(model: Model, config: Config) -> Model:
    """Raise if there are codes that GGUF has no type for. MXFP4's stand as their values."""
    coded = four_bit.find_weights(model.tensors, model.label, config)
    carried = {name: one for name, one in coded.items() if isinstance(one.dense, Mxfp4Experts)}
    model = dense.replace_codes(model, carried)
    if len(coded) > len(carried) or quantization.find_float8_scales(model.tensors):
        raise UsageError(
            f"{model.label} has weights in float8 or 4 bits, which llama.cpp doesn't run.",
            [Suggestion("To dequantize them:", ["--dtype", "bfloat16"])],
        )
    if quantization.list_int_quantized(model.tensors):
        raise make_gguf_error(model.label, "it is quantized", "Convert the dense model instead.")
    return model


def _drop_draft_layers(model: Model, options: ModelOptions) -> Model:
    """Drop the layers that predict several tokens at once, as transformers does."""
    prefixes: tuple[str, ...] = ("mtp.",)
    if options.get("num_nextn_predict_layers"):  # GLM and DeepSeek store it after the last layer
        prefixes += (f"model.layers.{options.layers}.",)
    return model.without([name for name in model.tensors if name.startswith(prefixes)], _DRAFT)


def _load_as_class(
    model: Model, config: Config, preparation: PrepareOptions, is_pooled: bool
) -> Model:
    """Check the tensors against the config, and return them as loaded, without tied copies."""
    model = hf_prepare.drop_averaging_counter(model)
    identity = identify(model, config, preparation)
    allowed = _GENERATIVE_AUTO_CLASSES | ({"AutoModel"} if is_pooled else set())
    if identity is None or allowed.isdisjoint(identity.fit.spec.model_class.auto):
        name = identity.fit.spec.name if identity else config.architecture
        why = f"its tensors are those of a {name[:60]}"
        raise make_gguf_error(model.label, why, _USE_ACTOR_ADVICE)
    match = identity.fit
    if identity.must_stay_unchanged:
        why = f"it doesn't match its own config ({match.problems})"
        raise make_gguf_error(model.label, why, "Correct the config, or copy the model again.")
    model = hf_prepare.apply_memory_names(hf_prepare.remove_wrapper(model, match.wrapper), match)
    model = gguf_names.drop_vision(identity.record_on(model))
    return model.without(ties.list_intact(model.tensors, match.spec), _TIED)


def _translate_names(model: Model, architecture: Architecture, heads: Heads) -> Model:
    new_by_old_name = gguf_names.translate_tensors(model.tensors, architecture, heads, model.label)
    if unmapped := [name for name in model.tensors if name not in new_by_old_name]:
        why = f"llama.cpp has no place for {format_names(unmapped, 3)}"
        advice = "If the model does without them, pass --exclude."
        if any(map(quantization.is_scale, unmapped)):
            advice = "Convert the dense model instead."
        raise make_gguf_error(model.label, why, advice)
    return model.with_replacements(new_by_old_name)


def _resolve_output_layer(model: Model, architecture: Architecture) -> Model:
    """Add a tied output layer where llama.cpp requires one, and refuse one that it would ignore."""
    if architecture.output_layer == "required":
        return gguf_names.add_tied_output(model)
    if architecture.output_layer == "tied" and gguf_names.OUTPUT in model.tensors:
        why = "its output layer is not tied to its embedding, as llama.cpp assumes"
        raise make_gguf_error(model.label, why, USE_TRANSFORMERS_ADVICE)
    return model


def cast_matrices(model: Model, dtype: dtypes.DType | None) -> Model:
    """Cast the matrices to `dtype`. Each keeps its own if that is None, or if it is in MXFP4."""
    matrices = {
        name: tensor
        for name, tensor in model.tensors.items()
        if not gguf_names.needs_float32(name, tensor) and not isinstance(tensor, BlockQuantized)
    }
    if dtype is None:
        _require_supported_dtypes(model.label, matrices)
        return model
    if any(isinstance(tensor, BlockQuantized) for tensor in model.tensors.values()):
        model = model.with_notes("wrote the experts in their own MXFP4 codes again")
    if dtype == dtypes.Q8_0 and _NEVER_QUANTIZED in matrices:
        kept = matrices.pop(_NEVER_QUANTIZED)
        _require_supported_dtypes(model.label, {_NEVER_QUANTIZED: kept})
    changed, ragged = {}, []
    for name, tensor in matrices.items():
        label = f"{model.label}: {name}"
        if dtype != dtypes.Q8_0:
            changed[name] = as_dtype(tensor, dtype, label)
        elif tensor.shape[-1] % Q8_WIDTH:
            changed[name] = as_dtype(tensor, dtypes.FLOAT16, label)
            ragged.append(name)
        else:
            changed[name] = as_q8_0(tensor, label)
    if ragged:
        model = model.with_notes(
            f"wrote {format_names(ragged, 2)} in float16, as q8_0 needs rows that divide by "
            f"{Q8_WIDTH}"
        )
    return model.with_tensors(changed)


def _require_supported_dtypes(label: str, matrices: dict[str, Tensor]) -> None:
    for name, tensor in matrices.items():
        if tensor.dtype not in _SUPPORTED_DTYPES:
            raise UsageError(
                f"{label}: {name} is {tensor.dtype}, which llama.cpp doesn't run. "
                "Pass --dtype with float32, bfloat16, float16 or q8_0."
            )
