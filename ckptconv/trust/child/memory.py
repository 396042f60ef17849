"""Making explicit the recurrent state that a module keeps in its own attributes, as rsl_rl's do."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from .errors import CannotExport

_PROBE_STEPS = 4

Compute = Callable[[Any, list[Any]], Any]  # from a module and an observation to its output


def is_recurrent(module: Any) -> bool:
    kinds = (torch.nn.RNNBase, torch.nn.RNNCellBase)
    return any(isinstance(part, kinds) for part in module.modules())


def find_initial_state(module: Any, compute: Compute, draw: Callable[[], list[Any]]) -> list[Any]:
    """Return the zeros that an episode starts with, or none if the module remembers nothing.

    Raises CannotExport if it remembers more than the states of its LSTMs and GRUs.
    """
    if not is_recurrent(module):
        return []
    observations = [draw() for _ in range(_PROBE_STEPS)]
    zeros = [
        torch.zeros(layer.num_layers, layer.hidden_size)
        for layer in _list_layers(module)
        for _ in range(_count_states(layer))
    ]
    with torch.no_grad():
        live = copy.deepcopy(module)
        expected = torch.cat([compute(live, observation) for observation in observations])
        for initial in ([], zeros):
            state, outputs = [tensor[None] for tensor in initial], []
            for observation in observations:
                with carry(fresh := copy.deepcopy(module), state) as state:
                    outputs.append(compute(fresh, observation))
            if torch.allclose(torch.cat(outputs), expected, rtol=1e-6, atol=0):
                return initial
    raise CannotExport("it remembers more between steps than the state of an nn.LSTM or an nn.GRU")


def require_none(script: Any, compute: Callable[[], Any]) -> None:
    """Raise if a TorchScript module changes its own tensors when it is called."""
    before = {name: tensor.clone() for name, tensor in script.state_dict().items()}
    with torch.no_grad():
        compute()
    if not all(torch.equal(before[name], tensor) for name, tensor in script.state_dict().items()):
        raise CannotExport(
            "its TorchScript keeps a state in its buffers. Name its class with --code"
        )


@contextmanager
def carry(module: Any, state: list[Any]) -> Iterator[list[Any]]:
    """Run the recurrent layers from `state`, whose batch is first. Yield the next state's list."""
    next_state = list(state)
    with ExitStack() as stack:
        start = 0
        for layer in _list_layers(module) if state else ():
            own = slice(start, start + _count_states(layer))
            stack.enter_context(patch.object(layer, "forward", _redirect(layer, next_state, own)))
            start = own.stop
        for part in module.modules() if state else ():
            stack.callback(vars(part).update, dict(vars(part)))  # so that it keeps no state itself
        yield next_state


def _list_layers(module: Any) -> list[Any]:
    """List the acting network's LSTMs and GRUs."""
    return [
        part
        for name, part in module.named_modules()
        if isinstance(part, (torch.nn.LSTM, torch.nn.GRU))
        and not name.startswith(("memory_c.", "memory_t."))
    ]


def _count_states(layer: Any) -> int:
    return 2 if isinstance(layer, torch.nn.LSTM) else 1


def _redirect(layer: Any, state: list[Any], own: slice) -> Callable[..., Any]:
    """Return a forward() that reads and writes its part of `state`, whatever its caller passes."""
    forward = layer.forward

    def run(inputs: Any, hx: Any = None) -> tuple[Any, Any]:
        given = tuple(tensor.transpose(0, 1).contiguous() for tensor in state[own])
        outputs, left = forward(inputs, given if len(given) > 1 else given[0])
        state[own] = [tensor.transpose(0, 1) for tensor in (left if len(given) > 1 else [left])]
        return outputs, left

    return run
