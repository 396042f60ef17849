"""A torch file in which an RL library has saved a whole agent: its policy, critics and scalers."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptconv.core.left_out import STRAY_TENSORS, TRAINING_STATE, LeftOut
from ckptconv.core.model import Base, Checkpoint, Model, ModelLoader
from ckptconv.core.tensor import Tensor
from ckptconv.errors import format_names
from ckptconv.formats.document import Document
from ckptconv.formats.probe import Probe
from ckptconv.formats.records import get_fields, get_nested
from ckptconv.frameworks.torch.reader import read_document
from ckptconv.readers.state_dicts import make_tree, read_model
from ckptconv.storage.tree import File

if TYPE_CHECKING:
    from ckptconv.core.policy_spec import PolicySpec

Keys = tuple[str, ...]  # the keys that lead to an entry of the saved object


@dataclass(frozen=True)
class Library:
    """What is known about the files of one library."""

    name: str
    load_policy: str  # "module:function", from a SavedAgent and the --set values to a PolicySpec
    known_entries: re.Pattern[str]  # those beside the policy that may hold tensors


@dataclass(frozen=True)
class SavedAgent:
    """One policy's weights, and the entries that were saved beside them."""

    library: Library
    file: File
    document: Document
    keys: Keys  # of the policy
    tensors: Mapping[str, Tensor]

    @property
    def entries(self) -> dict[Any, Any]:
        return get_fields(get_nested(self.document.root, *self.keys[:-1]))

    def read_entry(self, key: str, prefix: str = "") -> dict[str, Tensor]:
        """Return the tensors of an entry beside the policy, named as a sub-module's would be."""
        tensors = read_model(self.document, self.entries.get(key)).tensors
        return {f"{prefix}{key}.{name}": tensor for name, tensor in tensors.items()}

    def describe_custom_network(self, stock: re.Pattern[str], prefix: str = "") -> str | None:
        """Return how messages name a network with weights that the library doesn't save, or None.

        `stock` matches the names of a stock network's tensors, after `prefix`.
        """
        names = [name.removeprefix(prefix) for name in self.tensors]
        tree = make_tree(self.document)
        entries = {tree.name_of(key): value for key, value in self.entries.items()}
        for name, value in entries.items():
            is_known = self.library.known_entries.fullmatch(name)
            if not is_known and tree.entries(value) and tree.holds_arrays(value):
                names.append(name)
        unexplained = [name for name in names if not stock.fullmatch(name)]
        return f"a custom one, with {format_names(unexplained, 3)}" if unexplained else None


def get_state_keys(probe: Probe, *keys: str) -> list[str]:
    """List the names in the state dict that these keys lead to. There are none if it is absent."""
    state = get_fields(get_nested(probe.document.root, *keys)) if probe.document else {}
    return [name for name in state if isinstance(name, str)]


def read_agent(
    probe: Probe, library: Library, policies: Sequence[Keys], step: int | None
) -> Checkpoint:
    """Read a file as any other, and make policies of the state dicts at these keys."""
    assert probe.document is not None
    checkpoint = read_document(probe.document)
    is_alone = len(checkpoint.model_loaders) == 1
    keys_by_name = {"model" if is_alone else ".".join(keys): keys for keys in policies}

    def load(name: str, load_model: ModelLoader, base: Base | None) -> Model:
        assert probe.document is not None
        model = load_model(base)
        model = model if step is None else replace(model, step=step)
        if name not in keys_by_name:
            return model
        agent = SavedAgent(library, probe.file, probe.document, keys_by_name[name], model.tensors)
        return replace(model, load_policy=partial(_load_policy, agent))

    loaders = checkpoint.model_loaders
    return replace(
        checkpoint,
        model_loaders={name: partial(load, name, loaders[name]) for name in loaders},
        producer=library.name,
        left_out=tuple(_excuse_known(item, library) for item in checkpoint.left_out),
        policies=[name for name in keys_by_name if name in loaders],
    )


def _excuse_known(item: LeftOut, library: Library) -> LeftOut:
    """Count a loose tensor as training state if the library is known to save it."""
    is_stray = item.reason == STRAY_TENSORS and item.kind == "tensor"
    if is_stray and library.known_entries.fullmatch(item.name):
        return replace(item, reason=TRAINING_STATE, load=None)
    return item


def _load_policy(agent: SavedAgent, overrides: Mapping[str, Any] | None) -> PolicySpec:
    # Lowering imports NumPy, which reading the weights doesn't need.
    load: Callable[..., PolicySpec] = pkgutil.resolve_name(agent.library.load_policy)
    return load(agent, overrides or {})
