"""The fields that every network has, and those of its family's features."""

from __future__ import annotations

from dataclasses import replace

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from ckptconv.core.model import Model
from ckptconv.gguf.names import EMBEDDING, make_name
from ckptconv.gguf.options import Allowed, Fields, ModelOptions, Tensors
from ckptconv.gguf.rearranging import Heads
from ckptconv.gguf.settings.rope import build_rope
from ckptconv.gguf.settings.shapes import find_shape
from ckptconv.gguf.settings.windows import make_window_fields

# transformers honours these in a config of any type.
_COMMON_ASSUMED: Allowed = {"is_causal": (None, True), "per_layer_config": (None, {})}
_EPSILONS = {
    "rms_norm_eps": Keys.Attention.LAYERNORM_RMS_EPS,
    "layer_norm_eps": Keys.Attention.LAYERNORM_EPS,
    "layer_norm_epsilon": Keys.Attention.LAYERNORM_EPS,
}
_OTHER_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "v_head_dim")


def require_assumed_options(options: ModelOptions) -> None:
    family = options.family
    common = {
        name: values for name, values in _COMMON_ASSUMED.items() if name not in family.defaults
    }
    for name, allowed in {**common, **family.assumed}.items():
        options.require(name, options.get(name), allowed)


def get_head_counts(options: ModelOptions) -> Heads:
    defaults = options.family.defaults
    queries = keys = options.get_positive_int("num_attention_heads")
    if "num_key_value_heads" in defaults:
        keys = options.get_positive_int("num_key_value_heads", if_null=queries)
    others = [options.get_positive_int(name) if name in defaults else 1 for name in _OTHER_HEADS]
    return Heads(queries, keys, *others)


def add_network_fields(model: Model, options: ModelOptions) -> Model:
    """Add the network's fields, and any tensor that llama.cpp takes in place of a setting.

    Sizes come from the model's tensors, which have llama.cpp's names.
    """
    family, tensors = options.family, model.tensors
    _require_layer_count(options, tensors)
    vocab_size, width = tensors[EMBEDDING].shape
    heads = get_head_counts(options)
    head_size = _get_head_size(options, tensors, width, heads)
    (epsilon,) = _EPSILONS.keys() & family.defaults.keys()
    fields: Fields = {
        Keys.General.ARCHITECTURE: family.architecture,
        Keys.LLM.VOCAB_SIZE: vocab_size,
        Keys.LLM.CONTEXT_LENGTH: options.get_positive_int("max_position_embeddings"),
        Keys.LLM.EMBEDDING_LENGTH: width,
        Keys.LLM.BLOCK_COUNT: options.layers,
        Keys.Attention.HEAD_COUNT: heads.query_heads,
        Keys.Attention.HEAD_COUNT_KV: heads.kv_heads,
        Keys.Attention.KEY_LENGTH: head_size,
        Keys.Attention.VALUE_LENGTH: head_size,
        _EPSILONS[epsilon]: options.number(epsilon),
        Keys.LLM.FEED_FORWARD_LENGTH: _get_inner_size(options, tensors),
        **make_window_fields(options),
    }
    for make_fields in family.features:
        fields |= make_fields(options, tensors)
    rotatable = fields.get(Keys.Rope.DIMENSION_COUNT, head_size)
    assert isinstance(rotatable, int)
    rope = build_rope(options, rotatable)
    fields = {key.format(arch=family.architecture): v for key, v in (fields | rope.fields).items()}
    model = model.with_tensors({make_name(role): tensor for role, tensor in rope.divisors.items()})
    return replace(model, gguf_fields=fields).with_notes(*rope.notes)


def _require_layer_count(options: ModelOptions, tensors: Tensors) -> None:
    layers = {name.split(".")[1] for name in tensors if name.startswith("blk.")}
    if len(layers) != options.layers or str(options.layers - 1) not in layers:
        raise options.make_mismatch_error(f"{options.layers} layers")


def _get_head_size(options: ModelOptions, tensors: Tensors, width: int, heads: Heads) -> int:
    default_size = width // heads.query_heads
    if "v_head_dim" in options.family.defaults:
        return heads.latent_value_size
    if "head_dim" not in options.family.defaults:
        if width % heads.query_heads:
            raise options.make_mismatch_error(f"{heads.query_heads} heads")
        return default_size
    size = options.get_positive_int("head_dim", if_null=default_size)
    if not options.family.allows_custom_head_dim:
        options.require("head_dim", size, (default_size,))
    if find_shape(options, tensors, Role.ATTN_OUT) not in ((), (width, heads.query_heads * size)):
        raise options.make_mismatch_error(f"{heads.query_heads} heads of size {size}")
    if find_shape(options, tensors, Role.ATTN_K) not in ((), (heads.kv_heads * size, width)):
        raise options.make_mismatch_error(f"{heads.kv_heads} heads of size {size}")
    return size


def _get_inner_size(options: ModelOptions, tensors: Tensors) -> int:
    dense = find_shape(options, tensors, Role.FFN_DOWN)
    return (dense or find_shape(options, tensors, Role.FFN_DOWN_EXP))[-1]
