"""A builder for the body of the C act function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ckptconv.core.arrays import Array
from ckptconv.policy.backends.c import loops
from ckptconv.policy.backends.c.memory import (
    SCRATCH,
    Buffer,
    Scratch,
    Tables,
    format_literal,
    to_c_type,
)
from ckptconv.policy.graph import Value
from ckptconv.policy.program import PolicyProgram


class Body:
    """The statements so far, and the buffer of each value.

    A value that depends on no input is a constant, taken from the program's trace.
    """

    def __init__(self, program: PolicyProgram) -> None:
        self.lines: list[str] = []
        self.tables = Tables()
        self.scratch = {type: Scratch() for type in SCRATCH}
        self.buffers: dict[str, Buffer] = {}  # the computed values' buffers, by name
        self._trace = program.trace
        self._count = 0

    def traced(self, value: Value) -> Array:
        return self._trace[value.name]

    def operand(self, value: Value) -> Buffer:
        """Return a value's buffer for use in an expression, with a scalar constant as a literal."""
        array = self.traced(value)
        if value.name in self.buffers or array.size != 1:
            return self.array(value)
        type = to_c_type(array.dtype)
        return Buffer(format_literal(array.item(), type), type, array.shape, is_literal=True)

    def array(self, value: Value, role: str = "table") -> Buffer:
        if value.name in self.buffers:
            return self.buffers[value.name]
        return self.tables.add(role, self.traced(value), to_c_type(value.dtype))

    def floats(self, value: Value) -> Buffer:
        """Return a value's buffer as floats, the only type that the functions in kernels.c take."""
        buffer = self.array(value)
        return buffer if buffer.type == "float" else self.copy_of(buffer, "float")

    def constant(self, value: Value) -> Array:
        if value.name in self.buffers:
            raise ValueError(f"{value.name} should be a constant")
        return self.traced(value)

    def result(self, value: Value) -> Buffer:
        """Allocate the buffer of a value that is about to be computed."""
        buffer = self.temporary(self.traced(value).shape, to_c_type(value.dtype))
        self.buffers[value.name] = buffer
        return buffer

    def temporary(self, shape: Sequence[int], type: str) -> Buffer:
        self._count += 1
        buffer = Buffer(f"v{self._count}", type, tuple(shape))
        start = self.scratch[type].take(buffer.name, buffer.size)
        view = replace(buffer, name=f"state->{SCRATCH[type]}", offset=start)
        self.lines.append(f"{type} *const {buffer.name} = {view.pointer};")
        return buffer

    def copy_of(self, buffer: Buffer, type: str) -> Buffer:
        copy = self.temporary(buffer.shape, type)
        self.assign(copy, [buffer], str)
        return copy

    def assign(self, out: Buffer, operands: Sequence[Buffer], formula: Callable[..., str]) -> None:
        """Set each element of `out` to a formula of the operands' elements, which broadcast."""

        def statement(out_index: str, *indexes: str) -> str:
            elements = [buffer.at(index) for buffer, index in zip(operands, indexes, strict=True)]
            expression = formula(*elements)
            if out.type == "float" and any(buffer.type == "double" for buffer in operands):
                expression = f"(float)({expression})"
            return f"{out.at(out_index)} = {expression};"

        strides = [loops.compute_strides(buffer.shape, out.shape) for buffer in (out, *operands)]
        self.lines += loops.make_loops(out.shape, strides, statement)

    def call(self, function: str, *arguments: Buffer | int | str) -> None:
        texts = [arg.pointer if isinstance(arg, Buffer) else str(arg) for arg in arguments]
        self.lines.append(f"{function}({', '.join(texts)});")

    def keep_only(self, names: Iterable[str]) -> None:
        """Free the scratch memory of all values but these."""
        needed = {self.buffers[name].name for name in names if name in self.buffers}
        for scratch in self.scratch.values():
            scratch.keep_only(needed)
