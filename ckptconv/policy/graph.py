"""The graph that a policy is lowered to. Building it checks each shape against the weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ckptconv.core import dtypes
from ckptconv.core.arrays import from_numpy
from ckptconv.core.spaces import Path
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.policy.refusals import CannotRun

STAGES = ("preprocess", "network", "greedy", "sample", "finish")


class Value(NamedTuple):
    name: str
    shape: Shape  # without the batch axis
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Node(NamedTuple):
    op: str
    inputs: tuple[Value, ...]
    output: Value
    options: Mapping[str, Any]


@dataclass
class Graph:
    available: Mapping[str, Tensor]  # the checkpoint's weights
    stages: dict[str, list[Node]] = field(default_factory=lambda: {name: [] for name in STAGES})
    stage: str = "preprocess"
    weights: dict[str, Tensor] = field(default_factory=dict)  # those that are used
    constants: dict[str, Tensor] = field(default_factory=dict)
    observation: dict[Path, Value] = field(default_factory=dict)
    action: dict[Path, Value] = field(default_factory=dict)
    state: dict[Value, Value] = field(default_factory=dict)  # each starts at zero: its next value
    count: int = 0

    def nodes(self, *stages: str) -> Iterator[Node]:
        return (node for stage in stages or STAGES for node in self.stages[stage])

    @contextmanager
    def in_stage(self, stage: str) -> Iterator[None]:
        before, self.stage = self.stage, stage
        yield
        self.stage = before

    def fresh(self, shape: Shape, dtype: str = "float32") -> Value:
        self.count += 1
        return Value(f"%{self.count}", shape, dtype)

    def op(
        self, op: str, *inputs: Value, to: Shape | None = None, like: str = "", **options: Any
    ) -> Value:
        """The result has the first input's shape and dtype, unless `to` or `like` give others."""
        output = self.fresh(inputs[0].shape if to is None else to, like or inputs[0].dtype)
        self.stages[self.stage].append(Node(op, inputs, output, options))
        return output

    def new_state(self, name: str, shape: Shape, dtype: str = "float32") -> Value:
        value = Value(f"state.{name}", shape, dtype)
        self.state[value] = value
        return value

    def constant(self, array: Any, dtype: str = "float32") -> Value:
        name, tensor = f"constants.{len(self.constants)}", from_numpy(np.asarray(array, dtype))
        self.constants[name] = tensor
        return Value(name, tensor.shape, dtype)

    def has(self, name: str) -> bool:
        return name in self.available

    def weight(self, name: str, *shape: int | None) -> Value:
        """None in `shape` takes any size."""
        if name not in self.available:
            raise CannotRun(f"its weights lack {name}")
        tensor = self.available[name]
        fits = len(shape) == len(tensor.shape) and tensor.numel
        if not fits or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise CannotRun(
                f"{name} has the shape {list(tensor.shape)}, where its spaces and settings "
                f"imply [{wanted}]"
            )
        if tensor.dtype != dtypes.FLOAT32:
            raise CannotRun(f"{name} is {tensor.dtype}, and only float32 networks are run")
        self.weights[name] = tensor
        return Value(name, tensor.shape)

    def arithmetic(self, op: str, x: Value, other: Any) -> Value:
        """`other` is a value, or a number or array to keep as a constant."""
        return self.op(op, x, other if isinstance(other, Value) else self.constant(other, x.dtype))

    def add(self, x: Value, other: Any) -> Value:
        return self.arithmetic("add", x, other)

    def sub(self, x: Value, other: Any) -> Value:
        return self.arithmetic("sub", x, other)

    def mul(self, x: Value, other: Any) -> Value:
        return self.arithmetic("mul", x, other)

    def div(self, x: Value, other: Any) -> Value:
        return self.arithmetic("div", x, other)

    def clip(self, x: Value, low: Any, high: Any) -> Value:
        return self.op("clip", x, self.constant(low, x.dtype), self.constant(high, x.dtype))

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.op("cast", x, like=dtype, dtype=dtype)

    def reshape(self, x: Value, shape: Shape) -> Value:
        if math.prod(shape) != x.size:
            raise CannotRun(f"its network gives {x.size} values where {list(shape)} are needed")
        return x if x.shape == shape else self.op("reshape", x, to=shape, shape=list(shape))

    def flat(self, x: Value) -> Value:
        return self.reshape(x, (x.size,))

    def slice(self, x: Value, start: int, stop: int) -> Value:
        if (start, stop) == (0, x.shape[-1]):
            return x
        return self.op("slice", x, to=(*x.shape[:-1], stop - start), start=start, stop=stop)

    def split(self, x: Value, sizes: Sequence[int]) -> list[Value]:
        ends = np.cumsum(sizes).tolist()
        return [self.slice(x, end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def concat(self, parts: Sequence[Value]) -> Value:
        shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
        return parts[0] if len(parts) == 1 else self.op("concat", *parts, to=shape)

    def transpose(self, x: Value, *axes: int) -> Value:
        shape = tuple(x.shape[axis] for axis in axes)
        return self.op("transpose", x, to=shape, axes=[0, *(axis + 1 for axis in axes)])

    def sum(self, x: Value, axis: int) -> Value:
        """The axis stays, with size 1."""
        return self.op("sum", x, to=(*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis=axis + 1)

    def centred(self, x: Value, axis: int = 0) -> Value:
        return self.sub(x, self.div(self.sum(x, axis), x.shape[axis]))

    def one_hot(self, x: Value, sizes: Sequence[int]) -> Value:
        return self.op("one_hot", self.flat(x), to=(sum(sizes),), like="float32", sizes=list(sizes))


REWARD = Value("reward", ())
