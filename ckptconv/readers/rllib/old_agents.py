"""Where each of the old API's layouts keeps a policy's spaces, config and filter."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ckptconv.core.agent import Agent, Flatten, ObservationStep, Observer, SavedConfig, Unknown
from ckptconv.core.spaces import Space
from ckptconv.errors import CkptconvError, IncompleteError
from ckptconv.formats.document import Document
from ckptconv.formats.gym_spaces import original_space, read_space
from ckptconv.formats.records import Record, class_name, dig, fields, qualified_name
from ckptconv.readers.rllib import bare
from ckptconv.readers.rllib.filters import read_filter
from ckptconv.readers.rllib.weights import recorded_version, version_numbers
from ckptconv.storage.tree import File, Folder

ALGORITHM_STATE = ("algorithm_state.pkl", "algorithm_state.msgpck")
_POLICY_CLASS = re.compile(r"(\w+?)(Torch|TF[12]?)Policy(?:_eager|_traced)*")
_ALGORITHMS = {
    "PPO": "PPO", "APPO": "APPO", "AsyncPPO": "APPO", "Impala": "IMPALA", "VTrace": "IMPALA",
    "A3C": "A2C", "PG": "PG", "MARWIL": "MARWIL", "DQN": "DQN", "SimpleQ": "DQN", "SAC": "SAC",
    "CQL": "CQL", "DDPG": "DDPG",
}  # fmt: skip
_STOCK_MODELS = ("FullyConnectedNetwork", "VisionNetwork", "ComplexInputNetwork", "SACTorchModel")
_PASSIVE = {
    "ObsPreprocessorConnector", "StateBufferConnector", "ViewRequirementAgentConnector",
    "ClipRewardAgentConnector", "ConvertToNumpyConnector", "NormalizeActionsConnector",
    "ClipActionsConnector", "ImmutableActionsConnector",
}  # fmt: skip
_SPEC_FIELDS = ("policy_class", "observation_space", "action_space", "config")


def from_policy_state(
    document: Document, file: File, name: str, root: Folder | None, version: str | None
) -> Agent:
    spec = fields(dig(document.root, "policy_spec"))
    config = _config(document, spec.get("config"), file.name)
    steps: list[ObservationStep] = []
    connectors = [
        c
        for side in ("agent", "action")
        for c in _listed(dig(document.root, "connector_configs", side, 1))
    ]
    for connector, options in connectors:
        if connector.endswith("MeanStdObservationFilterAgentConnector"):
            steps.append(read_filter(document, options, file.name))
        elif connector not in _PASSIVE:
            steps.append(Unknown(f"the connector {connector} is code that we don't run"))
    if not steps and config.values.get("observation_filter", "NoFilter") != "NoFilter":
        steps = _filter_of_algorithm(file, name, root, config)
    configs = [config]
    if connectors:  # they, not the config, are what the sampler obeyed
        present = dict(connectors)
        clip = document.plain(present.get("ClipRewardAgentConnector"), 1) or {}
        actual = {
            "normalize_actions": "NormalizeActionsConnector" in present,
            "clip_actions": "ClipActionsConnector" in present,
            "clip_reward_inputs": dig(clip, "sign") or dig(clip, "limit") or False,
        }
        configs.insert(0, SavedConfig(f"the connectors in {file.name}", actual))
    agent = _agent(document, spec, configs, steps, version)
    return replace(agent, code={"policy_state": file.path})


def _listed(connectors: Any) -> list[tuple[str, Any]]:
    items = connectors if isinstance(connectors, list | tuple) else ()
    return [
        (name if isinstance(name := dig(item, 0), str) else "(unnamed)", dig(item, 1))
        for item in items
    ]


def _filter_of_algorithm(
    file: File, name: str, root: Folder | None, config: SavedConfig
) -> list[ObservationStep]:
    """Without connectors, the only copy of the statistics is in the algorithm's state."""
    state = root.first(*ALGORITHM_STATE) if root else None
    if not state:
        raise IncompleteError(
            f"{file.label} was trained with the filter {config.values['observation_filter']}, whose"
            " statistics are in algorithm_state.pkl, two folders up. Pass the whole checkpoint."
        )
    document = Document(state)
    steps = _filter(document, dig(document.root, "worker", "filters", name), state.name)
    return steps or [
        Unknown(f"the statistics of its {config.values['observation_filter']} were not saved")
    ]


def _filter(document: Document, saved: Any, source: str) -> list[ObservationStep]:
    kind = class_name(saved)
    if saved is None or kind == "NoFilter":
        return []
    if kind.endswith("MeanStdFilter") and qualified_name(saved).startswith("ray."):
        return [read_filter(document, saved, source)]
    return [Unknown(f"the observation filter {kind or '(unnamed)'} is code that we don't run")]


def from_worker(worker: Document, file: File, metadata: File | None, key: Any) -> Agent:
    saved = dig(worker.root, "policy_specs", key)
    is_tuple = isinstance(saved, Record) and saved.args  # a namedtuple in 1.x
    spec = (
        dict(zip(_SPEC_FIELDS, saved.args if is_tuple else saved, strict=False))
        if is_tuple or isinstance(saved, tuple)
        else fields(saved)
    )
    shared = _shared_config(worker, file, metadata)
    configs = [_config(worker, spec.get("config"), file.name), *filter(None, [shared])]
    steps = _filter(worker, dig(worker.root, "filters", key), file.name)
    agent = _agent(worker, spec, configs, steps, version_in(metadata))
    agent = replace(agent, version=agent.version or (1,))
    if (
        not spec and shared and "normalize_actions" not in shared.values
    ):  # before 1.5 the defaults differed
        return replace(agent, required=bare.ACTION_SCALING)
    return agent if shared else replace(agent, assumed=bare.ACTION_SCALING | bare.NETWORK_SETTINGS)


def _shared_config(worker: Document, file: File, metadata: File | None) -> SavedConfig | None:
    if config := dig(worker.root, "policy_config"):
        return _config(worker, config, file.name)
    places: list[tuple[File | None, tuple[str, ...]]] = [(metadata, ("last_result", "config"))]
    places += [
        (f.files.get(name), ())
        for f in (file.parent.parent, file.parent)
        for name in ("params.pkl", "params.json")
    ]
    problem = None
    for source, keys in places:
        try:
            document = Document(source, json_too=True) if source else None
        except CkptconvError as error:
            problem = problem or error
            continue
        if source and document and fields(config := dig(document.root, *keys)):
            return _config(document, config, source.name)
    if problem:
        raise problem
    return None


def version_in(metadata: File | None) -> str | None:
    try:
        version = dig(Document(metadata).root, "ray_version") if metadata else None
    except CkptconvError:
        return None
    return version[:40] if isinstance(version, str) else None


def from_module(document: Document, file: File) -> Agent:
    """policy.export_model pickles the whole network, and nothing of the policy around it."""
    if beside := file.parent.parent.first("policy_state.pkl"):
        folder = beside.parent
        root = folder.parent.parent if folder.parent.name == "policies" else None
        version = recorded_version(folder.first("rllib_checkpoint.json"))
        return from_policy_state(Document(beside), beside, folder.name, root, version)
    state = fields(document.root)
    spec = {"observation_space": state["obs_space"], "action_space": state["action_space"]}
    config = {
        "model": state["model_config"],
        "policy_model_config": dig(state, "_modules", "action_model", "model_config"),
    }
    agent = _agent(document, spec, [_config(document, config, file.name)], [], None)
    is_stock = (
        qualified_name(document.root).startswith("ray.rllib.")
        and class_name(document.root) in _STOCK_MODELS
    )
    return replace(
        agent,
        custom_network=None if is_stock else f"the model {class_name(document.root)}",
        assumed=bare.ACTION_SCALING,
        warnings=(*agent.warnings, bare.NO_CONNECTORS),
        code={"model": file.path},
    )


def _config(document: Document, saved: Any, source: str) -> SavedConfig:
    """The model's keys are lifted to the top, where --set has them."""
    values = document.plain(
        {k: v for k, v in fields(saved).items() if k not in ("env_config", "evaluation_config")}, 2
    )
    values |= {
        key: document.plain(fields(dig(saved, key)))
        for key in ("policy_model_config", "q_model_config", "policy_model", "Q_model")
        if dig(saved, key)
    }
    return SavedConfig(source, values | document.plain(fields(dig(saved, "model"))))


def _agent(
    document: Document,
    spec: dict[Any, Any],
    configs: list[SavedConfig],
    steps: list[ObservationStep],
    version: str | None,
) -> Agent:
    values = {key: value for config in reversed(configs) for key, value in config.values.items()}
    stored = spec.get("observation_space")
    flat, original = read_space(stored, document), read_space(original_space(stored), document)
    if values.get("custom_preprocessor"):
        steps = [
            Unknown(
                f"the custom preprocessor {values['custom_preprocessor']} is code that we don't run"
            )
        ]
    elif flat and flat.kind == "Box" and (original or _is_scaled_ram(flat, values)):
        steps = [_flatten(original or flat, flat), *steps]
    if values.get("observation_fn"):
        steps = [Unknown("its observation_fn is code that we don't run")]

    saved_class = spec.get("policy_class")
    name = saved_class if isinstance(saved_class, str) else class_name(saved_class)
    match = _POLICY_CLASS.fullmatch(name)
    algorithm = _ALGORITHMS.get(match[1]) if match and _is_rays(saved_class) else None
    custom = (
        values.get("custom_model")
        or dig(values, "policy_model_config", "custom_model")
        or dig(values, "policy_model", "custom_model")
    )
    is_atari = values.get("_is_atari") is True or re.search(
        "^ALE/|NoFrameskip", str(values.get("env"))
    )
    return Agent(
        "ModelV2",
        algorithm,
        read_space(spec.get("action_space"), document),
        {None: Observer(original or flat, tuple(steps))},
        tuple(configs),
        unknown_class=name if name and not algorithm else None,
        custom_network=f"the model {str(custom).strip('<>')}" if custom else None,
        framework="tf" if match and match[2] != "Torch" else "torch",
        version=version_numbers(version),
        warnings=(_ATARI,) * bool(is_atari) + (_UNSORTED,) * _is_unsorted(original),
    )


def _is_rays(policy_class: Any) -> bool:
    """Those that build_policy_class made are pickled by value, on top of its own `new_base`."""
    if isinstance(policy_class, str) or qualified_name(policy_class).startswith("ray."):
        return True
    base = dig(policy_class.args, 2, 0) if isinstance(policy_class, Record) else None
    return class_name(base) == "new_base" or qualified_name(base).startswith("ray.rllib.policy.")


_ATARI = (
    "RLlib wrapped this Atari environment (resizing and frame stacking). Feed the policy the"
    " wrapped observations."
)


_UNSORTED = (
    "its Dict observation is flattened in the space's own order, as RLlib does for an OrderedDict. "
    "If the environment returned plain dicts, RLlib sorted their keys instead."
)


def _is_unsorted(space: Space | None) -> bool:
    return space is not None and list(space.leaves()) != list(space.leaves(sort_keys=False))


def _is_scaled_ram(flat: Space, values: dict[str, Any]) -> bool:
    """Early versions keep no original space for it, only the preprocessor's made-up bounds."""
    is_made_up = flat.shape == (128,) and (flat.low == -1).all() and (flat.high == 1).all()
    return (
        bool(is_made_up)
        and not values.get("_disable_preprocessor_api")
        and values.get("preprocessor_pref", "") is not None
    )


def _flatten(original: Space, flat: Space) -> ObservationStep:
    if len(flat.shape) != 1 or any(leaf.shape == (210, 160, 3) for _, leaf in original.leaves()):
        return Unknown(
            "RLlib's Atari preprocessor crops and resizes its images, which is not implemented"
        )
    return Flatten(sort_keys=False, scales_atari_ram=True)
