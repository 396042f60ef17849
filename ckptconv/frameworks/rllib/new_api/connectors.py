"""The new API's connector pipelines: what happens before a module is called, and after.

    env_to_module_connector/       from an observation to the module's input
        class_and_ctor_args.pkl    the environment's spaces, and the list of connectors
        MeanStdFilter/state.pkl    a connector's folder is named after its class
    module_to_env_connector/       from the module's output to an action

Here an "agent id" names one of the agents of a multi-agent environment. It is None if there is
only one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptconv.core.policy_spec import (
    Flatten,
    ObservationStep,
    Preprocessor,
    SavedConfig,
    StackFrames,
    UnknownStep,
)
from ckptconv.core.spaces import Space
from ckptconv.errors import IncompleteError
from ckptconv.formats.document import Document
from ckptconv.formats.gym_spaces import read_space
from ckptconv.formats.records import get_class_name, get_fields, get_nested, get_qualified_name
from ckptconv.frameworks.rllib.files import CTOR_FILE
from ckptconv.frameworks.rllib.filters import read_filter
from ckptconv.frameworks.rllib.new_api.constructors import Ctor
from ckptconv.frameworks.rllib.new_api.history import AddHistory
from ckptconv.storage.tree import File, Folder

_COLLECTIONS = (list, tuple, set)

_FILTER = "MeanStdFilter"
_FRAME_STACKING = ("FrameStacking", "_FrameStacking")
_ADDS_OBSERVATION_TO_BATCH = "AddObservationsFromEpisodesToBatch"
_PASSTHROUGH_CONNECTORS = {
    # From the environment to the module.
    _ADDS_OBSERVATION_TO_BATCH,
    "AddStatesFromEpisodesToBatch",
    "AddTimeDimToBatchAndZeroPad",
    "AgentToModuleMapping",
    "BatchIndividualItems",
    "NumpyToTensor",
    "WriteObservationsToEpisodes",
    # From the module to the environment.
    "GetActions",
    "TensorToNumpy",
    "UnBatchToIndividualItems",
    "ModuleToAgentUnmapping",
    "RemoveSingleTsTimeRankFromBatch",
    "ListifyDataForVectorEnv",
}


@dataclass(frozen=True)
class _Connector:
    """One connector of a pipeline."""

    name: str  # its class name
    is_stock: bool  # Ray's own class, and not a user's class of the same name
    options: dict[Any, Any]  # its keyword arguments; empty in Ray 2.33, which doesn't save them

    @staticmethod
    def from_class(saved_class: Any, options: dict[Any, Any]) -> _Connector:
        is_stock = get_qualified_name(saved_class).startswith("ray.rllib.connectors.")
        return _Connector(name=get_class_name(saved_class), is_stock=is_stock, options=options)

    @property
    def is_passthrough(self) -> bool:
        return self.is_stock and self.name in _PASSTHROUGH_CONNECTORS

    @property
    def scales_actions(self) -> bool:
        return self.is_stock and self.name == "NormalizeAndClipActions"

    def as_unknown_step(self, may_change: str) -> UnknownStep:
        name = self.name or "(unnamed)"
        why = f"the connector {name} may change the {may_change}, and is code that we don't run"
        return UnknownStep(why)


class _Pipeline:
    """The connectors that were saved in one folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._ctor = Ctor(folder)
        self._connectors = _read_connectors(folder, self._ctor)


class ActionPipeline(_Pipeline):
    """The connectors between a module's output and the environment."""

    def read_scaling(self) -> SavedConfig | None:
        """Return the settings normalize_actions and clip_actions, or None if they weren't saved."""
        source = f"{self._folder.name}/{CTOR_FILE}"
        scalers = [connector for connector in self._connectors if connector.scales_actions]
        if not scalers:
            return SavedConfig(source, {"normalize_actions": False, "clip_actions": False})
        values = self._ctor.document.plain(scalers[-1].options, depth=1)
        return SavedConfig(source, values) if values else None

    def find_env_action_space(
        self, module_id: str, module_space: Space | None
    ) -> Space | UnknownStep | None:
        """Return the environment's action space, whose bounds may differ from the module's."""
        env_space = read_space(self._ctor.argument(1), self._ctor.document)
        if env_space is None or module_space is None or env_space.matches(module_space):
            return module_space
        if _get_structure(env_space) == _get_structure(module_space):
            return env_space
        by_agent = env_space.children if env_space.kind == "Dict" else {}
        same_structure = {
            key: space
            for key, space in by_agent.items()
            if _get_structure(space) == _get_structure(module_space)
        }
        if module_id in same_structure:
            return same_structure[module_id]
        if not same_structure or any(map(module_space.matches, same_structure.values())):
            return module_space
        first, *others = same_structure.values()
        if all(map(first.matches, others)):
            return first
        return UnknownStep(
            "the agents that may use it have action bounds that differ from its own and from each "
            "other's. Give the right ones with --set action_space=... --set connectors=none"
        )

    def list_unknown_steps(self) -> list[ObservationStep]:
        """Return an UnknownStep, which blocks extraction, for each connector that we can't run."""
        return [
            connector.as_unknown_step(may_change="action")
            for connector in self._connectors
            if not connector.scales_actions and not connector.is_passthrough
        ]


class ObservationPipeline(_Pipeline):
    """The connectors between the environment and a module's input."""

    def preprocessors(
        self, module_id: str, module_observations: Space | None, module_actions: Space | None
    ) -> dict[Any, Preprocessor]:
        """Return the preprocessor of each agent that may use a module, by agent id."""
        if all(connector.is_passthrough for connector in self._connectors):
            return {None: Preprocessor(module_observations)}

        env_observations = _read_input_space(self._ctor)
        agent_ids = self._find_agent_ids(module_id, module_actions, env_observations)
        if env_observations is None or not agent_ids:
            return {None: Preprocessor(env_observations, self._make_steps(agent_id=None))}
        return {
            agent_id: Preprocessor(env_observations.children[agent_id], self._make_steps(agent_id))
            for agent_id in agent_ids
        }

    def _find_agent_ids(
        self, module_id: str, module_actions: Space | None, env_observations: Space | None
    ) -> list[Any]:
        """Return the ids of the agents that may use a module, or [] if spaces aren't per agent.

        The mapping from agents to modules is a pickled function that cannot be run, so agents are
        matched by id and action space.
        """
        env_actions = read_space(self._ctor.argument(1), self._ctor.document)
        is_multi_agent = any(item.name == "AgentToModuleMapping" for item in self._connectors)
        if not is_multi_agent or env_observations is None or env_actions is None:
            return []
        if not _is_keyed_by_agent(env_observations, env_actions):
            return []
        compatible = [
            agent_id
            for agent_id, actions in env_actions.children.items()
            if module_actions is None or actions.matches(module_actions)
        ]
        same_id = [agent_id for agent_id in compatible if str(agent_id) == module_id]
        return same_id or compatible or list(env_observations.children)

    def _make_steps(self, agent_id: Any) -> tuple[ObservationStep, ...]:
        """Return the steps that the connectors apply to one agent's observation, in order."""
        steps: list[ObservationStep] = []
        # Once the observation is in the batch, a change to the episode doesn't reach the module.
        is_in_batch = False
        has_filter = False
        for connector in self._connectors:
            if connector.is_passthrough:
                is_in_batch |= connector.name == _ADDS_OBSERVATION_TO_BATCH
                continue

            is_second_filter = has_filter and connector.name == _FILTER
            has_filter |= connector.name == _FILTER
            if is_in_batch or is_second_filter:
                why = f"the connector {connector.name} is repeated or stands in an unusual place"
                steps.append(UnknownStep(why))
                continue

            step = self._make_step(connector, agent_id)
            if step is not None:
                steps.append(step)
            is_in_batch |= isinstance(step, StackFrames)  # which writes straight to the batch
        return tuple(steps)

    def _make_step(self, connector: _Connector, agent_id: Any) -> ObservationStep | None:
        """Return one connector's step for an agent's observation, or None if it changes nothing."""
        if not connector.is_stock:
            return connector.as_unknown_step(may_change="observation")
        if connector.name == "FlattenObservations":
            return _make_flatten_step(connector.options, agent_id)
        if connector.name == _FILTER:
            return self._read_filter_step(agent_id)
        if connector.name == "PrevActionsPrevRewards":
            return AddHistory(
                actions=self._get_count_option(connector, "n_prev_actions"),
                rewards=self._get_count_option(connector, "n_prev_rewards"),
            )
        if connector.name in _FRAME_STACKING:
            return StackFrames(count=self._get_count_option(connector, "num_frames"))
        return connector.as_unknown_step(may_change="observation")

    def _get_count_option(self, connector: _Connector, key: str) -> int | None:
        """Return a connector's option, or None if it wasn't saved or is not a count."""
        value = self._ctor.document.number(connector.options.get(key))
        return value if type(value) is int and value >= 0 else None

    def _read_filter_step(self, agent_id: Any) -> ObservationStep:
        filter_by_agent = get_fields(self._filter_state.root)
        if agent_id not in filter_by_agent:
            whose = "" if agent_id is None else f" for agent {agent_id}"
            return UnknownStep(f"its MeanStdFilter has no statistics{whose}")
        source = f"{_FILTER}/{self._find_filter_file().name}"
        return read_filter(self._filter_state, filter_by_agent[agent_id], source)

    @cached_property
    def _filter_state(self) -> Document:
        """The file that holds every agent's statistics, parsed once for all of them."""
        return Document(self._find_filter_file())

    def _find_filter_file(self) -> File:
        folder = self._folder.folders.get(_FILTER)
        file = folder.first("state.pkl", "state.msgpack") if folder else None
        if file is None:
            raise IncompleteError(
                f"{self._folder.label} has a MeanStdFilter, but lacks its statistics "
                "(MeanStdFilter/state.pkl). Copy the whole checkpoint."
            )
        return file


def _is_keyed_by_agent(observations: Space, actions: Space) -> bool:
    """Return whether an environment's spaces look like Dicts with one entry for each agent."""
    return observations.kind == "Dict" and observations.children.keys() == actions.children.keys()


def _make_flatten_step(options: dict[Any, Any], agent_id: Any) -> Flatten | None:
    """Return the step for a FlattenObservations, or None if it is limited to other agents."""
    limited_to = options.get("agent_ids")
    if agent_id is not None and isinstance(limited_to, _COLLECTIONS) and agent_id not in limited_to:
        return None
    removed = options.get("keys_to_remove")
    if not isinstance(removed, _COLLECTIONS):
        return Flatten()
    return Flatten(without=tuple(key for key in removed if isinstance(key, str)))


def _read_connectors(folder: Folder, pipeline: Ctor) -> list[_Connector]:
    """Return a pipeline's connectors, in the order in which they run."""
    listed = pipeline.kwargs.get("connectors")
    if isinstance(listed, list):  # of (class, args, kwargs)
        return [
            _Connector.from_class(get_nested(item, 0), options=get_fields(get_nested(item, 2)))
            for item in listed
        ]
    folders = _sort_connector_folders(folder, pipeline)
    return [_Connector.from_class(Ctor(inner).cls, options={}) for inner in folders]


def _sort_connector_folders(folder: Folder, pipeline: Ctor) -> list[Folder]:
    """Order the connectors' folders for Ray 2.33, which saves no list of them.

    Among the connectors that change the observation, only the filter's position varies. All other
    connectors are put after these.
    """
    order = ["PrevActionsPrevRewards", "FlattenObservations", "_FrameStacking"]
    if filter_folder := folder.folders.get(_FILTER):
        next_name = _infer_connector_after_filter(pipeline, filter_ctor=Ctor(filter_folder))
        order.insert(order.index(next_name), _FILTER)
    known = [folder.folders[name] for name in order if name in folder.folders]
    others = [subfolder for name, subfolder in folder.folders.items() if name not in order]
    return known + others


def _infer_connector_after_filter(pipeline: Ctor, filter_ctor: Ctor) -> str:
    """Infer the name of the connector after the filter, from the filter's input space."""
    env_space = _read_input_space(pipeline)
    filtered_space = _read_input_space(filter_ctor)
    if env_space and filtered_space and env_space.matches(filtered_space):
        return "PrevActionsPrevRewards"  # nothing has changed the observation yet
    if filtered_space and "_orig_obs" in filtered_space.children:
        return "FlattenObservations"  # the history has been added, and is still a Dict
    return "_FrameStacking"


def _read_input_space(ctor: Ctor) -> Space | None:
    """Read the observation space that a pipeline or connector took as its first argument."""
    return read_space(ctor.argument(0), ctor.document)


def _get_structure(space: Space) -> list[tuple[object, ...]]:
    """Return the structure of a space, without its bounds and dtypes."""
    return [(path, leaf.kind, leaf.shape, leaf.sizes) for path, leaf in space.leaves()]
