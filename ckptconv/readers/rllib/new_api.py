"""Checkpoints of RLlib's new API: a tree of components, with a folder for each RLModule."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckptconv.core.agent import Agent, ObservationStep, Observer, SavedConfig, Unknown
from ckptconv.core.model import Checkpoint, Model
from ckptconv.errors import CkptconvError, IncompleteError, damaged, listing
from ckptconv.formats.document import Document
from ckptconv.formats.gym_spaces import read_space
from ckptconv.formats.records import dig, fields, qualified_name
from ckptconv.readers.rllib import bare
from ckptconv.readers.rllib.connectors import CTOR, Ctor, Pipeline
from ckptconv.readers.rllib.weights import (
    read_weights,
    recorded_iteration,
    recorded_version,
    version_numbers,
)
from ckptconv.storage.tree import File, Folder

_STATE = ("module_state.pkl", "module_state.msgpack", "module_state.pt")
_ALGORITHM_STATE = ("algorithm_state.pkl", "algorithm_state.msgpack")
_METADATA_2_20 = "rl_module_metadata.json"
_WAYS_DOWN = (("learner_group", "learner", "rl_module"), ("learner", "rl_module"), ("rl_module",),
              ("learner", "module_state"), ("module_state",),
              ("env_runner", "rl_module"))  # fmt: skip
_STOCK = re.compile(
    r"ray\.rllib\.algorithms\..*\.(?:Default)?(PPO|APPO|BC|DQN|SAC|CQL)(?:Rainbow)?TorchRLModule"
)
_MASKING = re.compile(
    r"ray\.rllib\.examples\.rl_modules\.classes\.action_masking_rlm\.ActionMaskingTorchRLModule"
)


def find(place: File | Folder) -> Callable[[], Checkpoint] | None:
    if isinstance(place, File):
        if place.name not in _STATE:
            return None
        place = place.parent
    if place.name == "module_state_dir":
        place = place.parent
    holder = next(filter(None, (place.below(*way) for way in _WAYS_DOWN)), None)
    if holder or (_state_file(place) or _METADATA_2_20 in place.files):
        modules = _modules_in(holder or place)
        if holder or modules:
            return partial(_read, holder or place, modules, True)
        in_tree = (
            _algorithm_folder(place)
            or CTOR in place.parent.files
            or _METADATA_2_20 in place.parent.files
        )
        return partial(_read, place, {place.name if in_tree else "model": place}, False)
    return None


def _state_file(module: Folder) -> File | None:
    return module.folders.get("module_state_dir", module).first(*_STATE)


def _modules_in(folder: Folder) -> dict[str, Folder]:
    """A MultiRLModule's own module_state.pkl is an empty decoy."""
    is_component = folder.first(CTOR, _METADATA_2_20) or not _state_file(folder)
    return {
        name: inner
        for name, inner in folder.folders.items()
        if name != "module_state_dir"
        and (_state_file(inner) or (is_component and inner.first(CTOR, _METADATA_2_20)))
    }


def _algorithm_folder(module: Folder) -> Folder | None:
    """The whole checkpoint, if this folder is still in its place in one."""
    for folder in module.ancestors(4):
        holders = (folder.below(*way) for way in _WAYS_DOWN)
        holds_it = any(h and h.path in (module.path, module.parent.path) for h in holders)
        if holds_it and (
            folder.first("rllib_checkpoint.json", *_ALGORITHM_STATE)
            or "env_runner" in folder.folders
        ):
            return folder
    return None


def _read(holder: Folder, modules: dict[str, Folder], is_multi: bool) -> Checkpoint:
    if not modules:
        raise IncompleteError(
            f"{holder.label} holds no module's folder. Copy the whole checkpoint, or wait until it"
            " is saved."
        )
    root = _algorithm_folder(holder)
    version = recorded_version(
        root.first("rllib_checkpoint.json") if root else holder.first("metadata.json")
    )
    step = recorded_iteration(root.first(*_ALGORITHM_STATE)) if root else None
    models = {
        name: partial(_model, name, folder, root, version, step) for name, folder in modules.items()
    }
    lost = [name for name in _listed_modules(holder) if name not in modules] if is_multi else []
    warnings = (
        (f"{holder.label} lacks the folders of these modules: {listing(lost)}.",) if lost else ()
    )
    unfinished = bool(lost) or bool(
        root and not (root.first(*_ALGORITHM_STATE) and root.first("rllib_checkpoint.json"))
    )
    return Checkpoint(
        "rllib-new",
        models,
        f"Ray {version}" if version else "Ray",
        warnings,
        may_be_unfinished=unfinished,
    )


def _listed_modules(holder: Folder) -> list[str]:
    try:
        return [
            name
            for name in fields(Ctor(holder).kwargs.get("rl_module_specs"))
            if isinstance(name, str)
        ]
    except CkptconvError:
        return []


def _model(
    name: str, folder: Folder, root: Folder | None, version: str | None, step: int | None
) -> Model:
    if not (file := _state_file(folder)):
        raise IncompleteError(
            f"{folder.label} lacks module_state.pkl, which holds the weights. Copy it again."
        )
    document = Document(file)
    if not isinstance(document.root, dict):
        raise damaged(file.label, "it should hold a state dict, and does not")
    model = read_weights(document, document.root)
    return replace(model, step=step, agent=partial(_agent, name, folder, root, version))


@dataclass(frozen=True)
class _ModuleSpec:
    document: Document
    source: str
    cls: str
    catalog: str
    values: dict[Any, Any]


def _module_spec(folder: Folder) -> _ModuleSpec | None:
    if _METADATA_2_20 in folder.files:
        document = Document(folder.files[_METADATA_2_20], json_too=True)
        spec = fields(dig(document.root, "module_spec_dict"))
        values = fields(spec.get("module_config"))
        return _ModuleSpec(
            document,
            _METADATA_2_20,
            str(spec.get("module_class")),
            str(values.get("catalog_class_path") or ""),
            values,
        )
    if CTOR not in folder.files:
        return None
    ctor = Ctor(folder)
    values = (
        fields(dig(ctor.args, 0) or ctor.kwargs.get("config")) or ctor.kwargs
    )  # 2.33 has a config object
    catalog = qualified_name(values.get("catalog_class"))
    return _ModuleSpec(
        ctor.document, f"the module's {CTOR}", qualified_name(ctor.cls), catalog, values
    )


def _agent(name: str, folder: Folder, root: Folder | None, version: str | None) -> Agent:
    spec = _module_spec(folder)
    agent = _module_agent(spec) if spec else bare.unknown_agent("RLModule")
    agent = replace(agent, version=version_numbers(version), code={"module": folder.path})
    if root is None:
        return replace(agent, assumed=bare.ACTION_SCALING, warnings=(bare.NO_CONNECTORS,))
    return _with_connectors(replace(agent, assumed=frozenset(), warnings=()), name, root)


def _module_agent(spec: _ModuleSpec) -> Agent:
    observations, actions = (
        read_space(spec.values.get(k), spec.document) for k in ("observation_space", "action_space")
    )
    saved = spec.values.get("model_config") or spec.values.get("model_config_dict")
    config = spec.document.plain(fields(saved))
    if (
        "model_config" not in spec.values and "post_fcnet_activation" in config
    ):  # its name before 2.38
        config["head_fcnet_activation"] = config["post_fcnet_activation"]
    stock, is_masking = _STOCK.fullmatch(spec.cls), _MASKING.fullmatch(spec.cls)
    own_catalog = spec.catalog and not spec.catalog.startswith("ray.rllib.algorithms.")
    return Agent(
        "RLModule",
        stock[1] if stock else "PPO with action masking" if is_masking else None,
        actions,
        {None: Observer(observations)},
        (SavedConfig(spec.source, config),),
        network_space=observations,
        unknown_class=None if stock or is_masking else spec.cls.rpartition(".")[2] or "(unnamed)",
        custom_network=f"the catalog {spec.catalog.rpartition('.')[2]}" if own_catalog else None,
    )


def _with_connectors(agent: Agent, name: str, root: Folder) -> Agent:
    runners = (root.folders.get("env_runner"), root, root.folders.get("eval_env_runner"))
    runner = next((r for r in runners if r and "env_to_module_connector" in r.folders), None)
    incoming = runner and runner.folders["env_to_module_connector"]
    outgoing = runner and runner.folders.get("module_to_env_connector")
    scaling, problems = Pipeline(outgoing).action_scaling() if outgoing else (None, [])
    observers = (
        Pipeline(incoming).observers(name, agent.network_space, agent.action_space)
        if incoming
        else agent.observers
    )
    if scaling is None or incoming is None:
        config = _algorithm_config(root)
        keys = [
            key
            for key, pipeline in (
                ("_env_to_module_connector", incoming),
                ("_module_to_env_connector", outgoing),
            )
            if not pipeline
        ]
        problems += _unsaved_connectors(config, keys)
        scaling = scaling or SavedConfig(
            config.source, {k: config.values[k] for k in bare.ACTION_SCALING if k in config.values}
        )
    observers = {key: replace(o, steps=(*o.steps, *problems)) for key, o in observers.items()}
    return replace(agent, observers=observers, configs=(*agent.configs, scaling))


def _algorithm_config(root: Folder) -> SavedConfig:
    """Its "model" is the old API's, which is always there and has no effect here."""
    if CTOR in root.files:
        ctor = Ctor(root)
        return SavedConfig(
            CTOR, ctor.document.plain(fields(dig(ctor.args, 0) or ctor.kwargs.get("config")), 1)
        )
    if file := root.first(*_ALGORITHM_STATE):
        document = Document(file)
        if config := fields(dig(document.root, "config")):
            return SavedConfig(file.name, document.plain(config, 1))
    raise IncompleteError(
        f"{root.label} lacks the algorithm's config ({CTOR} or algorithm_state.pkl), which says "
        "how observations and actions are scaled. Copy the whole checkpoint."
    )


def _unsaved_connectors(config: SavedConfig, keys: list[str]) -> list[ObservationStep]:
    return [
        Unknown(
            f"its config sets {key.lstrip('_')}, but those connectors and their state are not in"
            " the checkpoint"
        )
        for key in keys
        if config.values.get(key)
    ]
