"""The new API's connector pipelines, as steps from an observation to the module's input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckptconv.core.agent import (
    AddHistory,
    Flatten,
    ObservationStep,
    Observer,
    SavedConfig,
    StackFrames,
    Unknown,
)
from ckptconv.core.spaces import Space
from ckptconv.errors import IncompleteError, damaged
from ckptconv.formats.document import Document
from ckptconv.formats.gym_spaces import read_space
from ckptconv.formats.records import class_name, dig, fields, qualified_name
from ckptconv.readers.rllib.filters import read_filter
from ckptconv.storage.tree import Folder

CTOR = "class_and_ctor_args.pkl"
_ADDS_OBSERVATION = "AddObservationsFromEpisodesToBatch"
_ONLY_MOVE_DATA = {
    _ADDS_OBSERVATION, "AddStatesFromEpisodesToBatch", "AddTimeDimToBatchAndZeroPad",
    "AgentToModuleMapping", "BatchIndividualItems", "NumpyToTensor", "WriteObservationsToEpisodes",
    "GetActions", "TensorToNumpy", "UnBatchToIndividualItems", "ModuleToAgentUnmapping",
    "RemoveSingleTsTimeRankFromBatch", "ListifyDataForVectorEnv",
}  # fmt: skip
_FRAME_STACKING = ("FrameStacking", "_FrameStacking")


class Ctor:
    """A component's class_and_ctor_args.pkl."""

    def __init__(self, folder: Folder) -> None:
        if CTOR not in folder.files:
            raise IncompleteError(f"{folder.label} lacks {CTOR}. Copy the whole checkpoint.")
        self.document = Document(folder.files[CTOR])
        self.cls, call = (
            dig(self.document.root, "class"),
            dig(self.document.root, "ctor_args_and_kwargs"),
        )
        if self.cls is None or call is None:
            raise damaged(self.document.label, "it names no class")
        self.args, self.kwargs = dig(call, 0), fields(dig(call, 1))


@dataclass(frozen=True)
class _Connector:
    name: str
    is_rays: bool
    options: dict[Any, Any] | None  # None in Ray 2.33, which doesn't save them


class Pipeline:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.ctor = folder, Ctor(folder)
        listed = self.ctor.kwargs.get("connectors")
        if isinstance(listed, list):
            self.connectors = [_connector(dig(item, 0), fields(dig(item, 2))) for item in listed]
        else:
            self.connectors = [
                _connector(Ctor(inner).cls, None) for inner in self._in_likely_order()
            ]

    def _in_likely_order(self) -> list[Folder]:
        """Ray 2.33 keeps no order. Only the filter's place varies, and its input space tells it."""
        order = ["PrevActionsPrevRewards", "FlattenObservations", "_FrameStacking"]
        if inner := self.folder.folders.get("MeanStdFilter"):
            ctor = Ctor(inner)
            raw, seen = (read_space(dig(c.args, 0), c.document) for c in (self.ctor, ctor))
            is_first = raw is not None and seen is not None and raw.matches(seen)
            order.insert(
                0 if is_first else 1 if seen and "_orig_obs" in seen.children else 2, inner.name
            )
        return sorted(
            self.folder.folders.values(),
            key=lambda f: order.index(f.name) if f.name in order else 9,
        )

    def action_scaling(self) -> tuple[SavedConfig | None, list[ObservationStep]]:
        """For the pipeline from module to environment: its settings, and what we cannot run."""
        values: dict[str, Any] | None = {"normalize_actions": False, "clip_actions": False}
        problems: list[ObservationStep] = []
        for connector in self.connectors:
            if connector.is_rays and connector.name == "NormalizeAndClipActions":
                values = connector.options and self.ctor.document.plain(connector.options, 1)
            elif not connector.is_rays or connector.name not in _ONLY_MOVE_DATA:
                problems.append(_unknown(connector, "action"))
        return SavedConfig(f"{self.folder.name}/{CTOR}", values) if values else None, problems

    def observers(
        self, module_id: str, module_space: Space | None, actions: Space | None
    ) -> dict[Any, Observer]:
        if all(c.is_rays and c.name in _ONLY_MOVE_DATA for c in self.connectors):
            return {None: Observer(module_space)}
        raw, raw_actions = (read_space(dig(self.ctor.args, i), self.ctor.document) for i in (0, 1))
        if not any(connector.name == "AgentToModuleMapping" for connector in self.connectors):
            return {None: Observer(raw, self._steps(None))}
        # Which agents use this module is decided by a pickled function, so go by ids and spaces.
        if (
            not raw
            or not raw_actions
            or raw.kind != "Dict"
            or raw.children.keys() != raw_actions.children.keys()
        ):
            return {None: Observer(raw, self._steps(None))}
        fitting = [
            a for a, space in raw_actions.children.items() if not actions or space.matches(actions)
        ]
        agents = [a for a in fitting if str(a) == module_id] or fitting or list(raw.children)
        return {agent: Observer(raw.children[agent], self._steps(agent)) for agent in agents}

    def _steps(self, agent: Any) -> tuple[ObservationStep, ...]:
        steps: list[ObservationStep] = []
        in_batch = False  # from here on, a change to the episode no longer reaches the module
        for index, connector in enumerate(self.connectors):
            if connector.is_rays and connector.name in _ONLY_MOVE_DATA:
                in_batch |= connector.name == _ADDS_OBSERVATION
            elif in_batch or any(
                c.name == connector.name == "MeanStdFilter" for c in self.connectors[:index]
            ):
                steps.append(
                    Unknown(
                        f"the connector {connector.name} is repeated or stands in an unusual place"
                    )
                )
            elif step := self._step(connector, agent):
                steps.append(step)
                in_batch |= isinstance(step, StackFrames)
        return tuple(steps)

    def _step(self, connector: _Connector, agent: Any) -> ObservationStep | None:
        options = connector.options or {}

        def count(key: str) -> int | None:
            value = self.ctor.document.number(options.get(key))
            return value if type(value) is int and value >= 0 else None

        name = connector.name if connector.is_rays else None
        if name == "FlattenObservations":
            only, without = options.get("agent_ids"), options.get("keys_to_remove")
            if agent is not None and isinstance(only, list | tuple | set) and agent not in only:
                return None
            return Flatten(
                without=(
                    tuple(k for k in without if isinstance(k, str))
                    if isinstance(without, list | tuple | set)
                    else ()
                )
            )
        if name == "MeanStdFilter":
            return self._filter(agent)
        if name == "PrevActionsPrevRewards":
            return AddHistory(count("n_prev_actions"), count("n_prev_rewards"))
        if name in _FRAME_STACKING:
            return StackFrames(count("num_frames"))
        return _unknown(connector, "observation")

    def _filter(self, agent: Any) -> ObservationStep:
        folder = self.folder.folders.get("MeanStdFilter")
        file = folder and folder.first("state.pkl", "state.msgpack")
        if not file:
            raise IncompleteError(
                f"{self.folder.label} has a MeanStdFilter, but lacks its statistics "
                "(MeanStdFilter/state.pkl). Copy the whole checkpoint."
            )
        document = Document(file)
        if agent not in fields(document.root):
            return Unknown(
                "its MeanStdFilter has no"
                f" statistics{'' if agent is None else f' for agent {agent}'}"
            )
        return read_filter(document, dig(document.root, agent), f"MeanStdFilter/{file.name}")


def _connector(cls: Any, options: dict[Any, Any] | None) -> _Connector:
    return _Connector(
        class_name(cls), qualified_name(cls).startswith("ray.rllib.connectors."), options
    )


def _unknown(connector: _Connector, what: str) -> Unknown:
    return Unknown(
        f"the connector {connector.name or '(unnamed)'} may change the {what}, and is code that we"
        " don't run"
    )
