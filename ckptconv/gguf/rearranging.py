"""The orders and forms in which llama.cpp wants particular tensors.

A tensor whose shape doesn't suit its rule is left unchanged, for the caller to notice.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from gguf import MODEL_TENSOR as Role

from ckptconv.core import dtypes, stacking
from ckptconv.core.arithmetic import read_as_float32
from ckptconv.core.tensor import Tensor
from ckptconv.formats.gguf.blocks import join_mxfp4
from ckptconv.hf.quantized.coded import Mxfp4Experts
from ckptconv.storage.checksum_tracker import ChecksumTracker

Parts = dict[Role, Tensor]


@dataclass(frozen=True)
class Heads:
    """The numbers of heads, by which tensors are rearranged."""

    query_heads: int
    kv_heads: int
    linear_key_heads: int = 1
    linear_value_heads: int = 1
    latent_value_size: int = 1  # of one head, in latent attention


def pair_query_halves(tensor: Tensor, heads: Heads) -> Tensor:
    """Interleave each head's halves. transformers rotates those, and llama.cpp neighbours."""
    return _pair_halves(tensor, heads.query_heads)


def pair_key_halves(tensor: Tensor, heads: Heads) -> Tensor:
    return _pair_halves(tensor, heads.kv_heads)


def _pair_halves(tensor: Tensor, count: int) -> Tensor:
    fits = tensor.shape[0] % (2 * count) == 0
    return stacking.transpose_grids(tensor, 0, count, rows=2) if fits else tensor


def regroup_qkv(fused: Tensor, heads: Heads) -> Tensor:
    """Reorder rows from q k v | q k v, head by head, to q q | k k | v v."""
    if fused.shape[0] % (3 * heads.query_heads):
        return fused
    return stacking.concatenate(_ungroup_rows(fused, heads.query_heads, (1, 1, 1)), axis=0)


def split_linear_qkvz(fused: Tensor, heads: Heads) -> Parts:
    """Split rows that are q k v z, key head by key head, into all of q, k and v, and all of z."""
    members = heads.linear_value_heads // heads.linear_key_heads
    if fused.shape[0] % (heads.linear_key_heads * (2 + 2 * members)) or not members:
        return {Role.SSM_IN: fused}
    *qkv, gate = _ungroup_rows(fused, heads.linear_key_heads, (1, 1, members, members))
    return {Role.ATTN_QKV: stacking.concatenate(qkv, axis=0), Role.ATTN_GATE: gate}


def _ungroup_rows(tensor: Tensor, groups: int, shares: tuple[int, ...]) -> list[Tensor]:
    """Cut each of `groups` runs of rows in the ratio `shares`, and gather each kind of piece."""
    unit = tensor.shape[0] // (groups * sum(shares))
    grouped = stacking.reshape(tensor, (groups, sum(shares), tensor.numel // groups // sum(shares)))
    pieces = []
    for index, share in enumerate(shares):
        piece = stacking.slice_axis(grouped, 1, sum(shares[:index]), share)
        pieces.append(stacking.reshape(piece, (groups * share * unit, *tensor.shape[1:])))
    return pieces


def tile_value_rows(tensor: Tensor, heads: Heads) -> Tensor:
    """Reorder linear attention's value heads from (key head, member) to (member, key head)."""
    return _tile_value_heads(tensor, 0, heads)


def tile_value_columns(tensor: Tensor, heads: Heads) -> Tensor:
    return _tile_value_heads(tensor, len(tensor.shape) - 1, heads)


def tile_values_after_keys(tensor: Tensor, heads: Heads) -> Tensor:
    """Tile the value heads in rows that are all of q, then of k, then of v."""
    keys, values = heads.linear_key_heads, heads.linear_value_heads
    size, rest = divmod(tensor.shape[0], 2 * keys + values)
    if rest or keys == values:
        return tensor
    first = stacking.slice_axis(tensor, 0, 0, 2 * keys * size)
    last = stacking.slice_axis(tensor, 0, 2 * keys * size, values * size)
    return stacking.concatenate([first, tile_value_rows(last, heads)], axis=0)


def _tile_value_heads(tensor: Tensor, axis: int, heads: Heads) -> Tensor:
    keys, values = heads.linear_key_heads, heads.linear_value_heads
    size, rest = divmod(tensor.shape[axis], values)
    if rest or values % keys or keys == values:
        return tensor
    before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
    by_head = stacking.reshape(tensor, (*before, keys, values // keys, size, *after))
    return stacking.reshape(stacking.transpose(by_head, axis, axis + 1), tensor.shape)


def split_latent_kv(fused: Tensor, heads: Heads) -> Parts:
    """Cut latent attention's up-projection into each head's key, transposed, and its value."""
    size, rest = divmod(fused.shape[0], heads.query_heads)
    key_size = size - heads.latent_value_size
    if rest or key_size <= 0 or len(fused.shape) != 2:
        return {Role.ATTN_KV_B: fused}
    by_head = stacking.reshape(fused, (heads.query_heads, size, fused.shape[1]))
    return {
        Role.ATTN_K_B: stacking.transpose(stacking.slice_axis(by_head, 1, 0, key_size), 1, 2),
        Role.ATTN_V_B: stacking.slice_axis(by_head, 1, key_size, heads.latent_value_size),
    }


def split_gate_and_up(fused: Tensor, heads: Heads) -> Parts:
    """Split experts whose first outputs are the gate's, and whose last are the up-projection's."""
    if len(fused.shape) != 3 or fused.shape[1] % 2:
        return {Role.FFN_GATE_UP_EXP: fused}
    half = fused.shape[1] // 2
    return {
        Role.FFN_GATE_EXP: stacking.slice_axis(fused, 1, 0, half),
        Role.FFN_UP_EXP: stacking.slice_axis(fused, 1, half, half),
    }


def split_alternate_outputs(fused: Tensor, heads: Heads) -> Parts:
    """Split gpt-oss's experts, or their biases. The even outputs are the gate's."""
    if len(fused.shape) < 2 or fused.shape[-1] % 2:
        return {Role.FFN_GATE_UP_EXP: fused}
    return {Role.FFN_GATE_EXP: _take_outputs(fused, 0), Role.FFN_UP_EXP: _take_outputs(fused, 1)}


def _take_outputs(fused: Tensor, parity: int) -> Tensor:
    def take(tensor: Tensor) -> Tensor:
        experts, outputs, *rest = tensor.shape
        pairs = stacking.reshape(tensor, (experts, outputs // 2, 2, *rest))
        taken = stacking.slice_axis(pairs, 2, parity, 1)
        return stacking.reshape(taken, (experts, outputs // 2, *rest))

    if isinstance(fused, Mxfp4Experts):
        return join_mxfp4(take(fused.blocks), take(fused.scales))
    return take(put_outputs_first(fused))


def put_outputs_first(tensor: Tensor) -> Tensor:
    """Turn gpt-oss's experts to (experts, outputs, inputs). Those in MXFP4 keep their codes."""
    if isinstance(tensor, Mxfp4Experts):
        return join_mxfp4(tensor.blocks, tensor.scales)
    return stacking.transpose(tensor, 1, 2) if len(tensor.shape) == 3 else tensor


def transpose_matrix(tensor: Tensor) -> Tensor:
    return stacking.transpose(tensor, 0, 1) if len(tensor.shape) == 2 else tensor


def drop_unit_axes(tensor: Tensor) -> Tensor:
    return stacking.reshape(tensor, tuple(size for size in tensor.shape if size != 1) or (1,))


class NegativeExp(Tensor):
    """-exp of another tensor, in float32."""

    __slots__ = ("base",)

    def __init__(self, base: Tensor) -> None:
        super().__init__(dtypes.FLOAT32, base.shape)
        self.base = base

    def read_into(self, start: int, out: memoryview, tracker: ChecksumTracker | None) -> None:
        values = read_as_float32(self.base, start, out, tracker)
        with np.errstate(all="ignore"):  # in float64, so that every processor rounds alike
            values[:] = -np.exp(values, dtype=np.float64)
