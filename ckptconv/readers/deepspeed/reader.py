"""A DeepSpeed tag folder as one model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from ckptconv.core.model import Checkpoint, Model
from ckptconv.core.tensor import Segment, Shape, Tensor
from ckptconv.errors import IncompleteError, UnsupportedError, damaged, listing
from ckptconv.formats.document import Document
from ckptconv.formats.records import dig
from ckptconv.hf.files import assets_in
from ckptconv.readers import ranks
from ckptconv.readers.deepspeed import files, masters, side_files
from ckptconv.readers.deepspeed.partitions import LayoutError, from_stripes
from ckptconv.readers.deepspeed.tensor_parallel import Joiner, unrecorded
from ckptconv.storage.tree import File, Folder

_KINDS = (files.MODEL, files.OPTIMIZER, files.EXPERT, files.LAYER)
_TRL_WRAPPER = "pretrained_model."
_SAMPLED = 8


def find(place: File | Folder) -> Callable[[], Checkpoint] | None:
    names = [place.name] if isinstance(place, File) else place.files
    if not any(kind.fullmatch(name) for name in names for kind in _KINDS):
        return None
    return partial(read, place if isinstance(place, Folder) else place.parent)


@dataclass
class _Slice:
    """What one model-parallel rank holds."""

    tensors: dict[str, Tensor]
    absent: dict[str, Shape | None] = field(default_factory=dict)
    frozen: set[str] = field(default_factory=set)
    stage: int = 0
    lacks_masters: bool = False
    stale: list[str] = field(default_factory=list)


def read(folder: Folder, without_frozen: bool = False) -> Checkpoint:
    model_files = files.by_rank(folder, files.MODEL)
    optimizer_files = files.by_rank(folder, files.OPTIMIZER)
    models = _open_models(folder, model_files)
    first = models[0]
    if first.root.get("ds_autoep_layers"):
        raise UnsupportedError(
            f"{first.label} was saved with AutoEP, whose layout is not supported. "
            "Convert it with DeepSpeed's ds_to_universal.py first."
        )
    is_pipeline = first.root["module"] is None
    extra = side_files.pipeline_layers(folder) if is_pipeline else side_files.experts(folder, first)
    if "zero" in folder.folders:
        format, whole = "deepspeed-universal", _universal(folder, models, model_files[0], extra)
    else:
        if optimizer_files:
            name = next(folder.matching(files.OPTIMIZER))[1].name
            firsts = {mp: found[min(found)] for mp, found in optimizer_files.items()}
            ranks.require_all(
                folder,
                firsts,
                len(models),
                lambda mp: name.replace("mp_rank_00", f"mp_rank_{mp:02}"),
            )
        slices = [
            _read_slice(folder, model, model_files[mp], optimizer_files.get(mp, {}), extra)
            for mp, model in enumerate(models)
        ]
        whole = (
            _join_stages(slices, models, extra)
            if is_pipeline
            else _join_slices(slices, first, extra)
        )
        format = f"deepspeed-zero{whole.stage}" if whole.stage else "deepspeed"
    if without_frozen:
        whole.tensors = {name: t for name, t in whole.tensors.items() if name not in whole.frozen}
        whole.absent = {}
    model = Model(
        whole.tensors,
        folder.label,
        first.count("global_steps"),
        assets_in(folder, folder.parent),
        absent=whole.absent,
        trained=(
            frozenset(whole.tensors.keys() - whole.frozen - first.buffers) if whole.stage else None
        ),
        lacks_frozen=first.left_out_frozen and not without_frozen,
        warnings=tuple(_warnings(folder, whole)),
    )
    version = first.root.get("ds_version")
    producer = f"DeepSpeed {version[:40]}" if isinstance(version, str) else "DeepSpeed"
    return Checkpoint(
        format, {"model": lambda: model}, producer, may_be_unfinished=whole.lacks_masters
    )


def _open_models(
    folder: Folder, model_files: Mapping[int, Mapping[int, File]]
) -> list[files.ModelFile]:
    firsts = {mp: found[0] for mp, found in model_files.items() if 0 in found}
    is_stage_3 = any(
        name.startswith("zero_pp") for name in folder.files if files.MODEL.fullmatch(name)
    )
    if 0 not in firsts:
        name = "zero_pp_rank_0_" * is_stage_3 + "mp_rank_00_model_states.pt"
        raise IncompleteError(
            f"{folder.label} lacks its model file ({name}), which names the tensors. "
            "Copy it from the first node, or wait until the save has finished."
        )
    first = files.ModelFile(firsts[0])
    count = first.count("mp_world_size") or 1
    ranks.require_all(
        folder, firsts, count, lambda mp: firsts[0].name.replace("mp_rank_00", f"mp_rank_{mp:02}")
    )
    models = [first, *(files.ModelFile(firsts[mp]) for mp in range(1, count))]
    ranks.require_agreement("step", {model.label: model.count("global_steps") for model in models})
    return models


def _read_slice(
    folder: Folder,
    model: files.ModelFile,
    model_files: Mapping[int, File],
    optimizer_files: Mapping[int, File],
    extra: Mapping[str, Tensor],
) -> _Slice:
    if not optimizer_files:
        if _is_stage_3(model_files):
            raise IncompleteError(
                f"{folder.label} is a ZeRO-3 checkpoint without its *_optim_states.pt files, which "
                "are the only place where stage 3 keeps weights. Restore those files."
            )
        result = _assemble(model, {}, {}, extra)
        result.lacks_masters = bool(model.groups)
        return result
    optimizers = masters.read_optimizers(folder, optimizer_files)
    trained = masters.master_weights(model, optimizers)
    is_stage_3 = optimizers[0].stage == 3
    frozen = _frozen_fragments(folder, model, model_files, len(optimizers)) if is_stage_3 else {}
    result = _assemble(model, trained, frozen, extra, is_stage_3)
    result.stage = optimizers[0].stage
    if not is_stage_3:
        result.stale = _out_of_step(trained, {**model.module, **extra})
    return result


def _is_stage_3(model_files: Mapping[int, File]) -> bool:
    return model_files[0].name.startswith("zero_pp")


def _frozen_fragments(
    folder: Folder, model: files.ModelFile, model_files: Mapping[int, File], world: int
) -> dict[str, Tensor]:
    if not model.frozen_shapes:
        return {}  # so the other ranks' model files aren't needed
    ranks.require_all(
        folder, model_files, world, lambda rank: files.sibling_name(model_files[0], rank)
    )
    fragments, steps = [], {}
    for rank in range(world):
        other = files.ModelFile(model_files[rank]) if rank else model
        fragments.append(files.tensors_in(other.document, other.root.get("frozen_param_fragments")))
        steps[other.label] = other.count("global_steps")
        if fragments[-1].keys() != model.frozen_shapes.keys():
            raise damaged(
                other.label, "its frozen parameters are quantized, or are not those of rank 0"
            )
    ranks.require_agreement("step", steps)
    tensors: dict[str, Tensor] = {}
    for name, shape in model.frozen_shapes.items():
        pieces = [fragment[name] for fragment in fragments]
        try:
            if any(piece.dtype != pieces[0].dtype for piece in pieces):
                raise LayoutError("the ranks' dtypes differ")
            tensors |= from_stripes({name: shape}, pieces)
        except LayoutError as error:
            raise damaged(folder.label, f"for the frozen {name}, {error}") from error
    return tensors


def _assemble(
    model: files.ModelFile,
    trained: Mapping[str, Tensor],
    frozen: Mapping[str, Tensor],
    extra: Mapping[str, Tensor],
    has_placeholders: bool = False,
) -> _Slice:
    """The saved state dict, with each parameter replaced by the best copy of it."""
    saved = {**model.module, **extra}
    # TRL's value-head model hides its wrapper in state_dict(), but DeepSpeed's lists show it.
    is_wrapped = "v_head.summary.weight" in saved and not any(
        n.startswith(_TRL_WRAPPER) for n in saved
    )

    def own(name: str) -> str:
        return name.removeprefix(_TRL_WRAPPER) if is_wrapped else name

    better = {own(name): tensor for name, tensor in {**frozen, **trained}.items()}
    # Names that share a storage in the state dict are tied, even where shared_params is missing.
    successors = {saved[name]: tensor for name, tensor in better.items() if name in saved}
    tensors = {name: successors.get(tensor, tensor) for name, tensor in saved.items()} | better
    aliases = {own(alias): own(owner) for alias, owner in model.aliases.items()}
    for alias, owner in aliases.items():
        is_real = has_placeholders or alias not in saved or saved[alias].numel
        if owner in better and is_real:  # empty parameters all look shared to DeepSpeed
            tensors[alias] = better[owner]

    known = {
        *better,
        *map(own, model.buffers),
        *(a for a, owner in aliases.items() if owner in better),
    }
    unfilled = [
        n for n, t in tensors.items() if has_placeholders and t.shape == (0,) and n not in known
    ]
    absent = dict.fromkeys(
        [*unfilled, *(owner for owner in aliases.values() if owner not in tensors)]
    )
    trained_ones = set(trained.values())
    return _Slice(
        {name: tensor for name, tensor in tensors.items() if name not in absent},
        absent,
        {n for n, t in tensors.items() if trained and t not in trained_ones}
        - set(map(own, model.buffers)),
    )


def _out_of_step(trained: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> list[str]:
    """A master weight rounds to its copy in the model file, if both are from one save."""
    names = [name for name in trained if name in saved]
    sample = names[:: len(names) // _SAMPLED + 1] + names[-1:]
    return [
        name for name in dict.fromkeys(sample) if not masters.rounds_to(trained[name], saved[name])
    ]


def _join_slices(
    slices: list[_Slice], first: files.ModelFile, experts: Mapping[str, Tensor]
) -> _Slice:
    whole = slices[0]
    if len(slices) > 1:
        if experts:
            raise unrecorded(first.label, "each expert")
        whole.tensors = Joiner(first).join([part.tensors for part in slices])
        whole.stale = [name for part in slices for name in part.stale]
    return whole


def _join_stages(
    stages: list[_Slice], models: list[files.ModelFile], layers: Mapping[str, Tensor]
) -> _Slice:
    whole = stages[0]
    for stage in stages[1:]:
        whole.tensors |= {n: t for n, t in stage.tensors.items() if t is not layers.get(n)}
        whole.stale += stage.stale
    whole.tensors = side_files.with_tied_layers(whole.tensors, layers)
    buffers = {name for model in models for name in model.buffers}
    whole.frozen = {
        name for name, t in whole.tensors.items() if t is layers.get(name) and name not in buffers
    }
    named = {name for model in models for group in model.groups for name in group} | buffers
    if lacking := sorted(
        n for n in named - whole.tensors.keys() if not n.startswith("tied_modules.")
    ):
        raise IncompleteError(
            f"{models[0].label} names {listing(lacking)}, but no layer_*-model_states.pt holds "
            "them. Collect the layer files from every node."
        )
    return whole


def _universal(
    folder: Folder,
    models: list[files.ModelFile],
    model_files: Mapping[int, File],
    extra: Mapping[str, Tensor],
) -> _Slice:
    """Only the names in param_shapes are read: the other folders hold 16-bit values, widened."""
    first, trained = models[0], {}
    for name, shape in (
        item for model in models for group in model.groups for item in group.items()
    ):
        place = folder.below("zero", name)
        if not place or "fp32.pt" not in place.files:
            raise IncompleteError(
                f"{folder.label} lacks zero/{name}/fp32.pt. Run ds_to_universal.py again."
            )
        document = Document(place.files["fp32.pt"])
        tensor = document.tensor(dig(document.root, "param") or document.root, name)
        if len(models) == 1 and tensor.shape != shape:  # stage 3 leaves it flat
            flat, tensor = tensor, Segment(tensor, 0, shape)
            if flat.numel != tensor.numel:
                raise damaged(document.label, f"it doesn't have the shape {list(shape)}")
        trained[name] = tensor
    is_stage_3 = _is_stage_3(model_files)
    frozen = (
        _frozen_fragments(folder, first, model_files, first.count("dp_world_size") or 1)
        if is_stage_3
        else {}
    )
    whole = _assemble(first, trained, frozen, extra, is_stage_3)
    if len(models) > 1 and first.root["module"] is not None and whole.frozen:
        raise unrecorded(first.label, listing(sorted(whole.frozen), 2))
    return whole


def _warnings(folder: Folder, whole: _Slice) -> list[str]:
    found = []
    if whole.lacks_masters:
        found.append(
            f"{folder.label} has no *_optim_states.pt files, so these are the weights in training "
            "precision, not the fp32 master weights."
        )
    if whole.stale:
        found.append(
            f"{folder.label}: the master weights don't round to those in the model file "
            f"({listing(whole.stale, 3)}). The files may come from different steps."
        )
    return found
