"""A state dict as one file, or as shards with an index, under transformers' file names."""

from __future__ import annotations

from collections.abc import Mapping

from ckptconv.core.plan import FilePlan, text_file
from ckptconv.core.tensor import Tensor
from ckptconv.formats.text import dump_json
from ckptconv.writers import safetensors_file, torch_file

WRITERS = {"pt": torch_file.plan, "safetensors": safetensors_file.plan}
_NAMES = {"pt": ("pytorch_model", "bin"), "safetensors": ("model", "safetensors")}


def plan(tensors: Mapping[str, Tensor], format: str, most: int, source: str) -> list[FilePlan]:
    (stem, suffix), write = _NAMES[format], WRITERS[format]
    shards, total = _packed(tensors, most, shares_ties=format == "pt")
    if len(shards) == 1:
        return [write(f"{stem}.{suffix}", tensors, source)]
    names = [f"{stem}-{n + 1:05}-of-{len(shards):05}.{suffix}" for n in range(len(shards))]
    weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return [
        *(write(name, shard, source) for name, shard in zip(names, shards, strict=True)),
        text_file(f"{stem}.{suffix}.index.json", dump_json(index)),
    ]


def _packed(
    tensors: Mapping[str, Tensor], most: int, shares_ties: bool
) -> tuple[list[dict[str, Tensor]], int]:
    """Greedy and in order, so the input is read in order. A tensor is never split."""
    shards: list[dict[str, Tensor]] = [{}]
    homes: dict[Tensor, dict[str, Tensor]] = {}
    used = total = 0
    for name, tensor in tensors.items():
        if not (shares_ties and tensor in homes):
            if used and used + tensor.nbytes > most:
                shards.append({})
                used = 0
            used, total = used + tensor.nbytes, total + tensor.nbytes
            homes[tensor] = shards[-1]
        homes[tensor][name] = tensor
    return shards, total
