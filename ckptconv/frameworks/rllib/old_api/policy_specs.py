"""The policy spec, config and filter, as read from each of the old API's layouts.

from_policy_state        a policy_state.pkl, in a folder for each policy
from_worker              a checkpoint-N file, which holds every policy
from_exported_network    a model.pt
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckptconv.core.policy_spec import ObservationStep, PolicySpec, SavedConfig, UnknownStep
from ckptconv.errors import IncompleteError
from ckptconv.formats.document import Document
from ckptconv.formats.records import (
    Record,
    get_class_name,
    get_fields,
    get_nested,
    get_qualified_name,
)
from ckptconv.frameworks.rllib import bare_weights, files
from ckptconv.frameworks.rllib.filters import read_filter
from ckptconv.frameworks.rllib.old_api.configs import (
    find_policy_entry,
    find_shared_config,
    read_config,
)
from ckptconv.frameworks.rllib.old_api.spec_dict import make_policy_spec
from ckptconv.frameworks.rllib.versions import read_json_version, read_tune_metadata_version
from ckptconv.storage.tree import File, Folder

_SPEC_FIELDS = ("policy_class", "observation_space", "action_space", "config")
_FULL_CONFIG_KEYS = {"clip_actions", "clip_rewards", "preprocessor_pref", "tf_session_args"}
_STOCK_MODELS = ("FullyConnectedNetwork", "VisionNetwork", "ComplexInputNetwork", "SACTorchModel")

# These need no step: they pass data through, or the spaces and settings imply what they do.
_IGNORED_CONNECTORS = {
    "ObsPreprocessorConnector",
    "StateBufferConnector",
    "ViewRequirementAgentConnector",
    "ClipRewardAgentConnector",
    "ConvertToNumpyConnector",
    "NormalizeActionsConnector",
    "ClipActionsConnector",
    "ImmutableActionsConnector",
}

_Connector = tuple[str, Any]  # its name and its options, as a policy's state lists it


def from_policy_state(
    document: Document, file: File, policy_id: str, root: Folder | None, version: str | None
) -> PolicySpec:
    """Read the policy spec in a policy_state.pkl. `root` is its checkpoint, if any."""
    spec = get_fields(get_nested(document.root, "policy_spec"))
    config = read_config(document, spec.get("config"), file.name)
    connectors = _read_connectors(document)

    steps = _make_connector_steps(document, connectors, file.name)
    filter_name = config.values.get("observation_filter", "NoFilter")
    if not steps and filter_name != "NoFilter":
        steps = _read_algorithm_state_filter(filter_name, file, policy_id=policy_id, root=root)

    configs = [config]
    if connectors:  # the sampler used them, so their settings go first and take precedence
        configs = [_infer_connector_settings(document, connectors, file.name), config]

    policy_spec = make_policy_spec(document, spec, configs, steps, version)
    return policy_spec.with_trusted_path("policy_state", file.path)


def _read_connectors(policy_state: Document) -> list[_Connector]:
    """List a policy's connectors: those before the network ("agent"), then after it ("action")."""
    connectors = []
    for side in ("agent", "action"):
        # Each side is saved as (the pipeline's name, [(a connector's name, its options), ...]).
        pipeline = get_nested(policy_state.root, "connector_configs", side)
        listed = get_nested(pipeline, 1)
        if not isinstance(listed, list | tuple):
            continue
        for item in listed:
            name = get_nested(item, 0)
            if not isinstance(name, str):
                name = "(unnamed)"
            connectors.append((name, get_nested(item, 1)))
    return connectors


def _make_connector_steps(
    document: Document, connectors: list[_Connector], source: str
) -> list[ObservationStep]:
    """Return a step for each filter connector, and an UnknownStep for each custom connector."""
    steps: list[ObservationStep] = []
    for name, options in connectors:
        if name.endswith("MeanStdObservationFilterAgentConnector"):
            steps.append(read_filter(document, options, source))
        elif name not in _IGNORED_CONNECTORS:
            steps.append(UnknownStep(f"the connector {name} is code that we don't run"))
    return steps


def _infer_connector_settings(
    document: Document, connectors: list[_Connector], source: str
) -> SavedConfig:
    """Infer the action scaling and reward clipping settings from which connectors are present."""
    options_by_name = dict(connectors)
    clipping = document.plain(options_by_name.get("ClipRewardAgentConnector"), depth=1)
    reward_limit = get_nested(clipping, "sign") or get_nested(clipping, "limit") or False
    values = {
        "normalize_actions": "NormalizeActionsConnector" in options_by_name,
        "clip_actions": "ClipActionsConnector" in options_by_name,
        # A recurrent network is fed the last reward, and this connector clipped it first.
        "clip_reward_inputs": reward_limit,
    }
    return SavedConfig(f"the connectors in {source}", values)


def _read_algorithm_state_filter(
    filter_name: str, policy_file: File, *, policy_id: str, root: Folder | None
) -> list[ObservationStep]:
    """Read a filter from the algorithm's state, which has the only copy if connectors are off."""
    state_file = root.first(*files.OLD_ALGORITHM_STATE) if root else None
    if state_file is None:
        raise IncompleteError(
            f"{policy_file.label} was trained with the filter {filter_name}, whose"
            " statistics are in algorithm_state.pkl, two folders up. Pass the whole checkpoint."
        )
    document = Document(state_file)
    saved = get_nested(document.root, "worker", "filters", policy_id)
    steps = _read_filter_steps(document, saved, state_file.name)
    return steps or [UnknownStep(f"the statistics of its {filter_name} were not saved")]


def _read_filter_steps(document: Document, saved: Any, source: str) -> list[ObservationStep]:
    """Return a list with a pickled filter's step, or [] if the filter does nothing."""
    filter_class = get_class_name(saved)
    if saved is None or filter_class == "NoFilter":
        return []
    if filter_class.endswith("MeanStdFilter") and get_qualified_name(saved).startswith("ray."):
        return [read_filter(document, saved, source)]
    name = filter_class or "(unnamed)"
    return [UnknownStep(f"the observation filter {name} is code that we don't run")]


def from_worker(
    worker: Document, file: File, policy_id: Any, tune_metadata: File | None
) -> PolicySpec:
    """Read one policy's spec from a checkpoint-N file, whose inner pickle is `worker`."""
    worker_spec = _spec_as_dict(get_nested(worker.root, "policy_specs", policy_id))
    spec, document, source = worker_spec, worker, file.name
    if not worker_spec and (listed := find_policy_entry(file, tune_metadata, policy_id)):
        saved, document, source = listed
        spec = _spec_as_dict(saved)
    shared_config = find_shared_config(worker, file, tune_metadata)
    overrides = read_config(document, spec.get("config"), source)
    configs = [overrides, shared_config] if shared_config else [overrides]
    steps = _read_filter_steps(worker, get_nested(worker.root, "filters", policy_id), file.name)
    version = read_tune_metadata_version(tune_metadata)

    policy_spec = make_policy_spec(document, spec, configs, steps, version)
    if not policy_spec.version:
        # This layout is from Ray 1, and was last used by 2.0.
        policy_spec = replace(policy_spec, version=(1,))
    if shared_config is None:
        missing = bare_weights.ACTION_SCALING_SETTINGS | bare_weights.NETWORK_SETTINGS
        return replace(policy_spec, settings_to_ask_for=missing)
    if worker_spec or "normalize_actions" in shared_config.values:
        return policy_spec
    # Without a spec it is from before Ray 1.5, whose defaults differed.
    if shared_config.values.keys() >= _FULL_CONFIG_KEYS:  # so this Ray had no such setting yet
        implied = SavedConfig(f"the age of {shared_config.source}", {"normalize_actions": False})
        return replace(policy_spec, configs=(*policy_spec.configs, implied))
    return replace(policy_spec, settings_to_ask_for=bare_weights.ACTION_SCALING_SETTINGS)


def _spec_as_dict(saved: Any) -> dict[Any, Any]:
    """Return the fields of RLlib's PolicySpec: a namedtuple in Ray 1, and an object in Ray 2.0."""
    if isinstance(saved, Record) and saved.args:  # a namedtuple is pickled as a call
        return dict(zip(_SPEC_FIELDS, saved.args, strict=False))
    if isinstance(saved, tuple | list):
        return dict(zip(_SPEC_FIELDS, saved, strict=False))
    return get_fields(saved)


def from_exported_network(document: Document, file: File) -> PolicySpec:
    """Read the policy spec of a model.pt, which holds the whole network but not its policy.

    If it was exported into a subfolder of its policy's folder, the policy's state is read instead.
    """
    if state_file := file.parent.parent.first("policy_state.pkl"):
        folder = state_file.parent
        version = read_json_version(folder.first(files.CHECKPOINT_JSON))
        root = files.find_checkpoint_root(folder)
        return from_policy_state(Document(state_file), state_file, folder.name, root, version)

    network = get_fields(document.root)
    spec = {"observation_space": network["obs_space"], "action_space": network["action_space"]}
    sac_actor_config = get_nested(network, "_modules", "action_model", "model_config")
    saved_config = {"model": network["model_config"], "policy_model_config": sac_actor_config}
    config = read_config(document, saved_config, file.name)
    policy_spec = make_policy_spec(document, spec, configs=[config], filter_steps=[], version=None)

    model_class = get_class_name(document.root)
    is_rllib_class = get_qualified_name(document.root).startswith("ray.rllib.")
    is_stock = is_rllib_class and model_class in _STOCK_MODELS
    custom = None if is_stock else f"the model {model_class}"
    return replace(
        policy_spec,
        custom_code=replace(policy_spec.custom_code, network=custom, trusted={"model": file.path}),
        settings_to_ask_for=bare_weights.ACTION_SCALING_SETTINGS,
        lacks_connectors=True,
    )
