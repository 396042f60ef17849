"""The policy spec of a new-API module: its class, spaces, config and connectors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckptconv.core.policy_spec import (
    CustomCode,
    ObservationStep,
    PolicySpec,
    Preprocessor,
    SavedConfig,
    UnknownStep,
)
from ckptconv.errors import IncompleteError
from ckptconv.formats.document import Document
from ckptconv.formats.gym_spaces import read_space
from ckptconv.formats.portable import encode_saved_space, encode_value
from ckptconv.formats.records import get_fields, get_nested, get_qualified_name
from ckptconv.frameworks.rllib import bare_weights
from ckptconv.frameworks.rllib.files import CTOR_FILE, MODULE_METADATA, NEW_ALGORITHM_STATE
from ckptconv.frameworks.rllib.new_api import lowering
from ckptconv.frameworks.rllib.new_api.connectors import ActionPipeline, ObservationPipeline
from ckptconv.frameworks.rllib.new_api.constructors import Ctor
from ckptconv.frameworks.rllib.versions import parse_major_minor
from ckptconv.storage.tree import Folder

_STOCK_MODULE = re.compile(
    r"ray\.rllib\.algorithms\..*\."
    r"(?:Default)?(?P<algorithm>PPO|APPO|BC|DQN|SAC|CQL)(?:Rainbow)?TorchRLModule"
)
_MASKING_MODULE = (
    "ray.rllib.examples.rl_modules.classes.action_masking_rlm.ActionMaskingTorchRLModule"
)
# The folders of the two connector pipelines. The algorithm's settings have the same names.
_ENV_TO_MODULE = "env_to_module_connector"
_MODULE_TO_ENV = "module_to_env_connector"


@dataclass(frozen=True)
class _ModuleSpec:
    """The class and arguments that a module was constructed with."""

    document: Document
    source: str  # how messages name the document
    class_path: str
    catalog_path: str  # the class that built its networks; "" if none is recorded
    arguments: dict[Any, Any]  # the spaces and the model's config

    @property
    def model_config(self) -> dict[Any, Any]:
        saved = self.arguments.get("model_config") or self.arguments.get("model_config_dict")
        return get_fields(saved)


def read_policy_spec(
    module_id: str, folder: Folder, *, root: Folder | None, version: str | None
) -> PolicySpec:
    """Read the policy spec of the module in `folder`. `root` is its checkpoint, if any."""
    spec = _read_module_spec(folder)
    policy_spec = _make_policy_spec(spec) if spec else bare_weights.make_bare_spec(is_new_api=True)
    policy_spec = replace(policy_spec, version=parse_major_minor(version))
    policy_spec = policy_spec.with_trusted_path("module", folder.path)
    if root is None:
        missing = policy_spec.settings_to_ask_for | bare_weights.ACTION_SCALING_SETTINGS
        return replace(policy_spec, settings_to_ask_for=missing, lacks_connectors=True)
    # The root has the connectors, which also record how actions are scaled.
    missing = policy_spec.settings_to_ask_for - bare_weights.ACTION_SCALING_SETTINGS
    policy_spec = replace(policy_spec, settings_to_ask_for=missing, lacks_connectors=False)
    return _add_connectors(policy_spec, module_id, root)


def _read_module_spec(folder: Folder) -> _ModuleSpec | None:
    """Read whichever file describes the module, or return None if the folder has only weights."""
    if MODULE_METADATA in folder.files:
        document = Document(folder.files[MODULE_METADATA], json_too=True)
        spec = get_fields(get_nested(document.root, "module_spec_dict"))
        arguments = get_fields(spec.get("module_config"))
        return _ModuleSpec(
            document=document,
            source=MODULE_METADATA,
            class_path=str(spec.get("module_class")),
            catalog_path=str(arguments.get("catalog_class_path") or ""),
            arguments=arguments,
        )
    if CTOR_FILE in folder.files:
        ctor = Ctor(folder)
        arguments = ctor.config() or ctor.kwargs  # Ray 2.33 passes them in one config object
        return _ModuleSpec(
            document=ctor.document,
            source=f"the module's {CTOR_FILE}",
            class_path=get_qualified_name(ctor.cls),
            catalog_path=get_qualified_name(arguments.get("catalog_class")),
            arguments=arguments,
        )
    return None


def _make_policy_spec(spec: _ModuleSpec) -> PolicySpec:
    """Build the policy spec of the module alone, as if it had no connectors."""
    observations = read_space(spec.arguments.get("observation_space"), spec.document)
    actions = read_space(spec.arguments.get("action_space"), spec.document)
    config = _read_model_config(spec)

    algorithm = _infer_algorithm(spec.class_path)
    unknown_class = None if algorithm else _get_class_name(spec.class_path) or "(unnamed)"
    catalog = None
    if spec.catalog_path and not spec.catalog_path.startswith("ray.rllib.algorithms."):
        catalog = _get_class_name(spec.catalog_path)

    return PolicySpec(
        lowering=lowering.LOWERING,
        algorithm=algorithm,
        action_space=actions,
        preprocessors={None: Preprocessor(observations)},
        configs=(config,),
        network_space=observations,
        custom_code=CustomCode(
            network=None if catalog is None else f"the catalog {catalog}",
            policy_class=unknown_class,
            is_framework_class=spec.class_path.startswith("ray.rllib."),
            class_name=unknown_class or catalog,
            build_config=partial(_make_build_config, spec),
        ),
    )


def _make_build_config(spec: _ModuleSpec) -> dict[str, Any]:
    """Return the classes, spaces and settings that --code rebuilds the module from."""
    arguments, document = spec.arguments, spec.document
    return {
        "class": {"is": "class", "name": spec.class_path},
        "catalog": {"is": "class", "name": spec.catalog_path},
        "model_config": encode_value(spec.model_config, document),
        "inference_only": arguments.get("inference_only") is True,
        "observation_space": encode_saved_space(arguments.get("observation_space"), document),
        "action_space": encode_saved_space(arguments.get("action_space"), document),
    }


def _read_model_config(spec: _ModuleSpec) -> SavedConfig:
    """Return the network's settings, with the head's activation under its current name."""
    values = spec.document.plain(spec.model_config)
    is_before_2_38 = "model_config" not in spec.arguments
    if is_before_2_38 and "post_fcnet_activation" in values:
        values["head_fcnet_activation"] = values["post_fcnet_activation"]
    return SavedConfig(spec.source, values)


def _infer_algorithm(class_path: str) -> str | None:
    """Return the algorithm that a module's class belongs to, or None if the class is unknown."""
    if stock := _STOCK_MODULE.fullmatch(class_path):
        return stock["algorithm"]
    if class_path == _MASKING_MODULE:
        return lowering.MASKED_PPO
    return None


def _get_class_name(class_path: str) -> str:
    return class_path.rpartition(".")[2]


def _add_connectors(policy_spec: PolicySpec, module_id: str, root: Folder) -> PolicySpec:
    """Add what the checkpoint's connectors do to the observations and the actions."""
    folders = _find_pipeline_folders(root)

    scaling = None
    unknown_steps: list[ObservationStep] = []
    if _MODULE_TO_ENV in folders:
        action_pipeline = ActionPipeline(folders[_MODULE_TO_ENV])
        scaling = action_pipeline.read_scaling()
        unknown_steps = action_pipeline.list_unknown_steps()
        actions = action_pipeline.find_env_action_space(module_id, policy_spec.action_space)
        if isinstance(actions, UnknownStep):
            unknown_steps.append(actions)
        else:
            policy_spec = replace(policy_spec, action_space=actions)

    preprocessors = policy_spec.preprocessors
    if _ENV_TO_MODULE in folders:
        pipeline = ObservationPipeline(folders[_ENV_TO_MODULE])
        observations = policy_spec.network_space
        preprocessors = pipeline.preprocessors(module_id, observations, policy_spec.action_space)

    # Fall back to the algorithm's config for whatever the pipelines don't record.
    if scaling is None or _ENV_TO_MODULE not in folders:
        config = _read_algorithm_config(root)
        unknown_steps += _list_unsaved_connectors(config, folders)
        if scaling is None:
            scaling = _select_action_scaling(config)

    preprocessors = {
        agent_id: replace(preprocessor, steps=(*preprocessor.steps, *unknown_steps))
        for agent_id, preprocessor in preprocessors.items()
    }
    configs = (*policy_spec.configs, scaling)
    return replace(policy_spec, preprocessors=preprocessors, configs=configs)


def _find_pipeline_folders(root: Folder) -> Mapping[str, Folder]:
    """Return the subfolders, by name, of the first folder that has the pipelines, or else {}.

    That is the training runner, the root or the evaluation runner, in turn.
    """
    for runner in (root.folders.get("env_runner"), root, root.folders.get("eval_env_runner")):
        if runner and _ENV_TO_MODULE in runner.folders:
            return runner.folders
    return {}


def _read_algorithm_config(root: Folder) -> SavedConfig:
    """Read the top level of the algorithm's config.

    The "model" in it is the old API's, which is always there and has no effect on a module.
    """
    if CTOR_FILE in root.files:
        ctor = Ctor(root)
        return SavedConfig(CTOR_FILE, ctor.document.plain(ctor.config(), depth=1))
    if file := root.first(*NEW_ALGORITHM_STATE):
        document = Document(file)
        if config := get_fields(get_nested(document.root, "config")):
            return SavedConfig(file.name, document.plain(config, depth=1))
    raise IncompleteError(
        f"{root.label} lacks the algorithm's config ({CTOR_FILE} or algorithm_state.pkl), which "
        "says how observations and actions are scaled. Copy the whole checkpoint."
    )


def _select_action_scaling(config: SavedConfig) -> SavedConfig:
    keys = bare_weights.ACTION_SCALING_SETTINGS & config.values.keys()
    return SavedConfig(config.source, {key: config.values[key] for key in keys})


def _list_unsaved_connectors(
    config: SavedConfig, folders: Mapping[str, Folder]
) -> list[ObservationStep]:
    """Return an UnknownStep for each pipeline that the config customises but wasn't saved."""
    steps: list[ObservationStep] = []
    for setting in (_ENV_TO_MODULE, _MODULE_TO_ENV):
        is_customised = config.values.get(f"_{setting}")  # the config keeps it as a private field
        if is_customised and setting not in folders:
            why = (
                f"its config sets {setting}, but those connectors and their state are not in the"
                " checkpoint"
            )
            steps.append(UnknownStep(why))
    return steps
