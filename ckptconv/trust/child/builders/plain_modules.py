"""The builder for a plain nn.Module policy, such as those of CleanRL, Tianshou and rsl_rl.

The module maps observations to logits or actions.
"""

from __future__ import annotations

import inspect
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.distributions import Categorical, Distribution, Normal

from .. import memory, spaces
from ..build_request import BuildRequest
from ..errors import CannotExport, MissingSettings
from ..live import (
    LiveNetwork,
    LiveStep,
    Tensors,
    describe_mismatch,
    format_names,
    get_dist_inputs,
    load_strictly,
)
from ..recording import draw_inputs

_OBSERVATION_PATTERN = r"(n_|num_)?(actor_|critic_)?(obs|observation|state|input)s?"
_ACTION_PATTERN = r"(n_|num_)?(act|action)s?"
_STATE_PATTERN = r"\w*(state|hidden|memory|carry|hx)s?\w*|h0?"


class Convention:
    """How a library's classes are constructed and called. These are the ways of a plain module."""

    # The methods with which they compute actions. One of these is preferred to forward().
    acting_methods: tuple[str, ...] = ("act_inference", "get_action_and_value", "get_action")

    def list_arguments(self, build_request: BuildRequest, parameters: Any) -> dict[str, Any]:
        """Return the arguments that the library itself would pass for these parameters."""
        return {}

    def call(self, module: Any, method: str, obs: Any) -> Any:
        return module(obs) if method == "forward" else attrgetter(method)(module)(obs)


def build(build_request: BuildRequest, convention: Convention | None = None) -> LiveNetwork:
    code = build_request.code
    if code is None:
        return _load_script(build_request)
    build_with = partial(_build_with, build_request, convention or Convention())
    if chosen := code.get_named_class():
        return build_with(chosen)
    return code.build_matching_class(torch.nn.Module, build_with)


def _build_with(build_request: BuildRequest, convention: Convention, make: Any) -> LiveNetwork:
    """Build the module and load its weights. `make` is its class or a factory function."""
    module = make(**_infer_arguments(make, build_request, convention))
    prefix = _find_prefix(module, build_request)
    weights = _select_weights(module, build_request, prefix)
    load_strictly(module, weights)
    method = _choose_method(module, build_request, convention)
    _require_stateless(module, method)
    live = _LivePlainModule(module, build_request, method, convention)
    live.prefix = prefix
    loaded = {prefix + name for name in weights}
    live.unused = [name for name in build_request.weights if name not in loaded]
    if not all(name.startswith(prefix) for name in live.unused):
        live.settings["prefix"] = prefix
    live.find_memory()
    for name in loaded.intersection(build_request.request["means"]):
        if not live.depends_on(name.removeprefix(prefix)):
            live.unused.append(name)
    return live


def _load_script(build_request: BuildRequest) -> LiveNetwork:
    """Load a TorchScript file. torch.export rejects TorchScript, so it is retraced as a module."""
    script = torch.jit.load(build_request.request["trusted"]["script"], map_location="cpu").eval()
    return _LiveScript(script, build_request, build_request.settings.get("call", "forward"))


def _infer_arguments(
    make: Any, build_request: BuildRequest, convention: Convention
) -> dict[str, Any]:
    """Return constructor arguments: those from --set, plus spaces and sizes inferred by name."""
    parameters = inspect.signature(make).parameters
    arguments = convention.list_arguments(build_request, parameters) | build_request.arguments
    unknown = []
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name in arguments or is_variadic or parameter.default is not parameter.empty:
            continue
        arguments[name] = _infer_argument(name, build_request)
        if arguments[name] is None:
            unknown.append(name)
    if unknown:
        example = build_request.arguments | dict.fromkeys(unknown, 64)
        why = f"{make.__name__} also takes {format_names(unknown)}"
        raise MissingSettings(why, {"arguments": json.dumps(example)})
    return arguments


def _infer_argument(name: str, build_request: BuildRequest) -> Any:
    observations, actions = build_request["observation_space"], build_request["action_space"]
    if re.fullmatch("(vec_)?envs?", name):
        env_spaces = {"observation_space": observations, "action_space": actions}
        single_spaces = {f"single_{key}": space for key, space in env_spaces.items()}
        return SimpleNamespace(**env_spaces, **single_spaces)
    for pattern, space in ((_OBSERVATION_PATTERN, observations), (_ACTION_PATTERN, actions)):
        if re.fullmatch(f"{pattern}_space", name):
            return space
        if spaces.is_nested(space):
            continue
        choices = sum(spaces.count_choices(space))
        if re.fullmatch(f"{pattern}_shape", name):
            return (choices,) if choices else space.shape
        if re.fullmatch(f"{pattern}(_dims?|_size|_n)?", name):
            return choices or math.prod(space.shape)
    return None


def _find_prefix(module: Any, build_request: BuildRequest) -> str:
    """Find the module's prefix in a state dict that may also hold a critic and target networks."""
    if "prefix" in build_request.settings:
        return str(build_request.settings["prefix"])
    first = next(iter(module.state_dict()), "")
    matches = {}
    for name in build_request.weights:
        prefix = name[: len(name) - len(first)]
        if name.endswith(first) and (not prefix or prefix.endswith(".")):
            weights = _select_weights(module, build_request, prefix)
            if not describe_mismatch(module, weights):
                matches[prefix] = weights
    if not matches:
        return ""
    shortest, *others = sorted(matches, key=len)
    for other in others:
        if not all(torch.equal(matches[shortest][name], t) for name, t in matches[other].items()):
            why = f"the weights under both {shortest} and {other} fit the network"
            raise MissingSettings(why, {"prefix": shortest})
    return shortest


def _select_weights(module: Any, build_request: BuildRequest, prefix: str) -> dict[str, Any]:
    """Return the weights under `prefix`, named without it, but no spare one that it lacks."""
    own, spare = module.state_dict(), re.compile(build_request.request["spare_weights"])
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in build_request.weights.items()
        if name.startswith(prefix)
        and (name.removeprefix(prefix) in own or not spare.fullmatch(name))
    }


def _choose_method(module: Any, build_request: BuildRequest, convention: Convention) -> str:
    if "call" in build_request.settings:
        return str(build_request.settings["call"])
    known = [name for name in convention.acting_methods if hasattr(module, name)]
    if len(known) == 1:
        return known[0]
    if not known and type(module).forward is not torch.nn.Module.forward:
        return "forward"
    others = [name for name, value in vars(type(module)).items() if inspect.isfunction(value)]
    offered = known or [name for name in (*others, *module._modules) if not name.startswith("_")]
    why = f"nothing says which of {format_names(offered)} gives its actions"
    raise MissingSettings(why, {"call": offered[0]})


def _require_stateless(module: Any, method: str) -> None:
    """Raise if a recurrent module takes its state as an argument.

    Tianshou's default of `state=None` would otherwise make it look stateless.
    """
    target = attrgetter(method)(module)
    _, *others = inspect.signature(getattr(target, "forward", target)).parameters or [""]
    states = [name for name in others if re.fullmatch(_STATE_PATTERN, name)]
    if states and memory.is_recurrent(module):
        raise CannotExport(
            f"it is recurrent, and takes its memory as `{states[0]}`. Have the class keep it in "
            "an attribute, as rsl_rl's do"
        )


class _LivePlainModule(LiveNetwork):
    """A plain module. If it samples an action, it gets the mode and we record the distribution."""

    def __init__(
        self, module: Any, build_request: BuildRequest, method: str, convention: Convention
    ) -> None:
        super().__init__(module, build_request["observation_space"], build_request["action_space"])
        self._method = self.settings["call"] = method
        self._convention = convention
        output = build_request.settings.get("output") or build_request["output"]
        is_continuous = not spaces.count_choices(self.action_space)
        self.gives_actions = output == "actions" or (output == "means" and is_continuous)

    def forward(self, leaves: Tensors, previous: Tensors, state: Tensors) -> tuple[Any, Tensors]:
        with memory.carry(self.network, state) as next_state:
            return self._compute(self.network, leaves), next_state

    def find_memory(self) -> None:
        """Give the network a state, if its recurrent layers remember earlier calls."""
        self.initial_state = memory.find_initial_state(self.network, self._compute, self._draw)

    def depends_on(self, name: str) -> bool:
        """Return whether the output changes with one of the network's tensors."""
        tensor = self.network.state_dict()[name]
        saved = tensor.clone()
        step = partial(self.forward, self._draw(), [], self.make_initial_state(1))
        with torch.no_grad():
            before, _ = step()
            tensor.fill_(math.nan)
            after, _ = step()
            tensor.copy_(saved)
        return not torch.equal(before, after)

    def _draw(self) -> list[Any]:
        return draw_inputs(self, rows=1)[0]

    def _compute(self, module: Any, leaves: list[Any]) -> Any:
        leaf_spaces = spaces.list_leaves(self.observation_space)
        is_discrete = [spaces.count_choices(space) for space in leaf_spaces]
        inputs = (leaf if is_discrete[n] else leaf.float() for n, leaf in enumerate(leaves))
        obs = spaces.unflatten(self.observation_space, inputs)
        with _patch_sampling() as sampled:
            result = self._convention.call(module, self._method, obs)
        if self.gives_actions:
            is_nested = spaces.is_nested(self.action_space)
            return self.as_dist_inputs(result if is_nested else _get_first_tensor(result))
        if sampled:
            return torch.cat([get_dist_inputs(distribution) for distribution in sampled], dim=1)
        return _get_first_tensor(result)


class _LiveScript(_LivePlainModule):
    """A TorchScript module. The script is the reference, and a trace of it is exported."""

    def __init__(self, script: Any, build_request: BuildRequest, method: str) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx

        super().__init__(script, build_request, method, Convention())
        self.settings["class"] = script.original_name
        leaves, _ = draw_inputs(self, rows=1)
        self._script = script
        memory.require_none(script, partial(self._compute, script, leaves))
        try:
            with torch.no_grad(), torch.jit.optimized_execution(False):
                trace = make_fx(lambda *inputs: self.reference([*inputs], [], []).dist_inputs)
                self.network = trace(*leaves)
        except RuntimeError as error:  # make_fx refuses to read a tensor's values
            raise CannotExport("its TorchScript cannot be traced without its data") from error

    def forward(self, leaves: Tensors, previous: Tensors, state: Tensors) -> tuple[Any, Tensors]:
        return self.network(*leaves), []

    def reference(self, leaves: Tensors, previous: Tensors, state: Tensors) -> LiveStep:
        return LiveStep(self._compute(self._script, leaves), [], actions=None)


def _get_first_tensor(result: Any) -> Any:
    """Return the first tensor in a result. Any value, log-probability or state comes after it."""
    while not isinstance(result, torch.Tensor):
        if isinstance(result, Distribution):
            return get_dist_inputs(result)
        result = next(iter(result.values())) if isinstance(result, Mapping) else result[0]
    return result


@contextmanager
def _patch_sampling() -> Iterator[list[Any]]:
    """Patch sampling to return the mode. Yield a list that collects the sampled distributions."""
    sampled: list[Any] = []

    def take_mode(distribution: Any, sample_shape: object = ()) -> Any:
        sampled.append(distribution)
        is_normal = isinstance(distribution, Normal)
        return distribution.loc if is_normal else distribution.logits.argmax(-1)

    def refuse(distribution: Any, sample_shape: object = ()) -> Any:
        raise CannotExport(
            f"it samples from a {type(distribution).__name__}, whose mode is not implemented. "
            "Name a method or sub-module that gives the action, with --set call=NAME"
        )

    with ExitStack() as patches:
        patches.enter_context(patch.multiple(Normal, sample=take_mode, rsample=take_mode))
        patches.enter_context(patch.object(Categorical, "sample", take_mode))
        patches.enter_context(patch.object(Distribution, "sample", refuse))
        yield sampled
