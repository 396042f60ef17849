"""The TorchScript file of a policy, as Isaac Lab, rsl_rl and legged_gym export it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptconv.core.model import Base, Checkpoint, Model, Opener
from ckptconv.formats.document import Document
from ckptconv.formats.probe import Probe
from ckptconv.formats.records import get_class_name
from ckptconv.frameworks.torch import torchscript
from ckptconv.frameworks.torch.reader import read_document
from ckptconv.storage.tree import File

if TYPE_CHECKING:
    from ckptconv.core.policy_spec import PolicySpec

_EXPORTER = re.compile(r"_TorchPolicyExporter|_Torch(MLP|LSTM|GRU)Model|PolicyExporter\w*")
_BARE_NETWORKS = ("Sequential", "MLP")  # legged_gym exports its actor as it is
_LAYER_TENSOR = re.compile(r"[0-9]+\.(weight|bias)")


def find_by_content(probe: Probe) -> Opener | None:
    if not probe.document or not torchscript.is_torchscript(probe.document):
        return None
    class_name = get_class_name(probe.document.root)
    if class_name in _BARE_NETWORKS or _EXPORTER.fullmatch(class_name):
        return partial(_read, probe.file, probe.document, class_name in _BARE_NETWORKS)
    return None


def _read(file: File, document: Document, is_bare: bool) -> Checkpoint:
    checkpoint = read_document(document)
    if list(checkpoint.model_loaders) != ["model"]:
        return checkpoint

    def load(base: Base | None) -> Model:
        model = checkpoint.model_loaders["model"](base)
        has_kernels = any(len(tensor.shape) > 2 for tensor in model.tensors.values())
        is_mlp = all(map(_LAYER_TENSOR.fullmatch, model.tensors)) and not has_kernels
        if is_bare and not is_mlp:
            return model
        return replace(model, load_policy=partial(_load_policy, file, document, model))

    return replace(checkpoint, model_loaders={"model": load})


def _load_policy(
    file: File, document: Document, model: Model, overrides: Mapping[str, Any] | None
) -> PolicySpec:
    from ckptconv.frameworks.isaac_lab import lowering  # this imports NumPy

    return lowering.load_policy(file, document, model.tensors)
