"""A pickle interpreter that imports nothing and calls nothing.

The standard unpicklers won't do: the C one cannot skip an array's bytes, the Python one allocates
whatever a file claims, and stand-in classes break on lambdas and on classes pickled by value.
Here globals and calls become records, and long byte strings become windows of the file.
"""

from __future__ import annotations

from collections.abc import Callable
from struct import Struct
from struct import error as StructError
from typing import Any

from ckptconv import limits
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats.pickle_builtins import add_members, call, set_items
from ckptconv.formats.records import PERSISTENT, Global, LongText, Record
from ckptconv.storage.sources import Source

_SHORT_BYTES = 256
_SHORT_TEXT = 1 << 14
_BLOCK = 1 << 16
_MARGIN = 2 + 255  # an opcode with any argument whose length fits one byte
_U2, _U4, _I4, _U8, _F8 = (Struct(code).unpack_from for code in ("<H", "<I", "<i", "<Q", ">d"))
_MALFORMED = (IndexError, KeyError, TypeError, ValueError, AttributeError, StructError)


def load(source: Source) -> Any:
    return load_at(source, 0)[0]


def load_at(source: Source, offset: int) -> tuple[Any, int, list[Any]]:
    """The pickle that starts at `offset`, where it ends, and the persistent ids in it."""
    return _Machine(source, offset, limits.PICKLE_OPCODES, limits.PICKLE_BYTES).run()


def load_index(source: Source, most_bytes: int) -> Any:
    """A pickle without arrays, which can therefore be bounded by its length alone."""
    limits.check(source.label, "bytes of pickle", source.size, most_bytes)
    return _Machine(source, 0, 4 * most_bytes, most_bytes).run()[0]


class _Machine:
    def __init__(self, source: Source, offset: int, most_opcodes: int, most_bytes: int) -> None:
        self.source, self.most_opcodes, self.most_bytes = source, most_opcodes, most_bytes
        self.block, self.block_start, self.position = b"", offset, 0
        self.first_counted = offset  # moves up by what is skipped
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.references: list[Any] = []
        self.opcodes = 0

    def run(self) -> tuple[Any, int, list[Any]]:
        try:
            return self._run(), self.block_start + self.position, self.references
        except _MALFORMED as error:
            if self.block_start + len(self.block) >= self.source.size and self._near_end():
                raise damaged(self.source.label, "its pickle is cut off") from error
            raise damaged(self.source.label, "its pickle is malformed") from error

    def _near_end(self) -> bool:
        return self.position + _MARGIN >= len(self.block)

    def _run(self) -> Any:
        """The opcodes that make up nearly all of a checkpoint are inline, commonest first."""
        stack, marks, memo = self.stack, self.marks, self.memo
        push, pop = stack.append, stack.pop
        block, at, refill_at, count = self.block, 0, -1, 0
        while True:
            if at > refill_at:
                self.position, self.opcodes, count = at, self.opcodes + count, 0
                refill_at = self._refill()
                block, at = self.block, self.position
            count += 1
            code = block[at]
            at += 1
            if code == 0x94:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif code == 0x72:  # LONG_BINPUT
                memo[_U4(block, at)[0]] = stack[-1]
                at += 4
            elif code == 0x68:  # BINGET
                push(memo[block[at]])
                at += 1
            elif code == 0x4B:  # BININT1
                push(block[at])
                at += 1
            elif code == 0x28:  # MARK
                marks.append(len(stack))
            elif code == 0x74:  # TUPLE
                mark = marks.pop()
                stack[mark:] = (tuple(stack[mark:]),)
            elif code == 0x52:  # REDUCE
                args = pop()
                stack[-1] = call(stack[-1], args)
                count += 2  # an object costs more than most opcodes do
            elif code == 0x71:  # BINPUT
                memo[block[at]] = stack[-1]
                at += 1
            elif code == 0x8C or (code == 0x58 and block[at + 1 : at + 4] == b"\0\0\0"):
                start = at + (1 if code == 0x8C else 4)  # SHORT_BINUNICODE, or a short BINUNICODE
                at = start + block[at]
                push(block[start:at].decode("utf-8", "surrogatepass"))
            elif code == 0x86:  # TUPLE2
                last = pop()
                stack[-1] = (stack[-1], last)
            elif code == 0x85:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code == 0x4D:  # BININT2
                push(_U2(block, at)[0])
                at += 2
            elif code == 0x6A:  # LONG_BINGET
                push(memo[_U4(block, at)[0]])
                at += 4
            elif code == 0x51:  # BINPERSID
                self.references.append(stack[-1])
                stack[-1] = Record(PERSISTENT, (stack[-1],))
                count += 1
            elif code == 0x30:  # POP
                marks.pop() if marks and marks[-1] == len(stack) else pop()
            elif code == 0x2E:  # STOP
                self.position = at
                return pop()
            else:
                self.position = at
                _RARE[code](self)
                count += 2
                at = self.position
                if block is not self.block:
                    block, refill_at = self.block, -1

    def _refill(self) -> int:
        """Check the limits, and make sure that a short opcode lies whole in the block."""
        label = self.source.label
        self.block_start += self.position
        limits.check(label, "pickle opcodes", self.opcodes, self.most_opcodes)
        limits.check(label, "values on a pickle's stack", len(self.stack), limits.PICKLE_STACK)
        limits.check(label, "levels of nesting", len(self.marks), 10 * limits.NESTING)
        self._check_length(0)
        self.block = self.block[self.position :]
        self.position = 0
        if len(self.block) < 2 * _MARGIN:
            self.block += self.source.read(self.block_start + len(self.block), _BLOCK)
        at_end = self.block_start + len(self.block) >= self.source.size
        return len(self.block) if at_end else len(self.block) - _MARGIN - 3

    def _check_length(self, more: int) -> None:
        length = self.block_start - self.first_counted + more
        limits.check(self.source.label, "bytes of pickle", length, self.most_bytes)

    def skip(self, length: int) -> Source:
        window = self.source.window(self.block_start + self.position, length)
        self.position += length
        if self.position > len(self.block):
            self.block, self.block_start, self.position = b"", self.block_start + self.position, 0
        return window

    def take(self, length: int) -> bytes:
        if self.position + length <= len(self.block):
            self.position += length
            return self.block[self.position - length : self.position]
        self._check_length(length)
        return self.skip(length).read()

    def number(self, unpack: Callable[[bytes], tuple[Any, ...]], size: int) -> Any:
        return unpack(self.take(size))[0]

    def line(self) -> bytes:
        end = self.block.find(b"\n", self.position)
        length, ahead = end - self.position, _BLOCK
        while length < 0:
            self._check_length(ahead)
            text = self.source.read(self.block_start + self.position, ahead)
            length = text.find(b"\n")
            if length < 0 and len(text) < ahead:
                raise damaged(self.source.label, "its pickle is cut off")
            ahead *= 4
        return self.take(length + 1)[:-1]

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def push_bytes(self, length: int) -> None:
        self.push(self.take(length) if length <= _SHORT_BYTES else self._left_on_disk(length))

    def push_text(self, length: int) -> None:
        if length <= _SHORT_TEXT:
            self.push(self.take(length).decode("utf-8", "surrogatepass"))
        else:
            self.push(LongText(self._left_on_disk(length)))

    def push_python2_string(self, length: int) -> None:
        short = 0 <= length <= _SHORT_TEXT
        self.push(self.take(length).decode("latin-1") if short else self._left_on_disk(length))

    def push_long(self, length: int) -> None:
        limits.check(self.source.label, "bytes in one integer", length, _SHORT_TEXT)
        self.push(int.from_bytes(self.take(length), "little", signed=True))

    def _left_on_disk(self, length: int) -> Source:
        self.first_counted += length
        return self.skip(length)

    def since_mark(self) -> list[Any]:
        return self.last(len(self.stack) - self.marks.pop())

    def last(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self.stack):
            raise IndexError("the stack is too short")
        values = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return values

    def push_global(self, module: Any, name: Any) -> None:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a global is named by two strings")
        self.push(Global("builtins" if module == "__builtin__" else module, name))

    def push_call(self, callee: Any, args: Any, kwargs: Any = None) -> None:
        self.push(Record(callee, tuple(args), kwargs) if kwargs else call(callee, args))

    def push_old_instance(self, callee: Any = None) -> None:
        values = self.since_mark()
        self.push(Record(callee or values.pop(0), tuple(values)))

    def push_dict(self, values: list[Any]) -> None:
        self.push({})
        set_items(self.stack[-1], values)

    def push_set(self, values: list[Any], frozen: bool = False) -> None:
        self.opcodes += 3  # even an empty set takes over 200 bytes
        members: set[Any] = set()
        add_members(members, values)
        self.push(frozenset(members) if frozen else members)

    def append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Record):
            target.items = target.items or []
            target = target.items
        target.extend(values)

    def set_items(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Record):
            target.entries = target.entries or {}
            target = target.entries
        set_items(target, values)

    def add_members(self, values: list[Any]) -> None:
        add_members(self.stack[-1], values)

    def build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Record):  # a dict's own state, such as _metadata, is dropped
            self.stack[-1].state = state

    def put(self, key: int) -> None:
        self.memo[key & 0xFFFFFFFF] = self.stack[-1]

    def check_protocol(self) -> None:
        if (version := self.take(1)[0]) > 5:
            raise UnsupportedError(
                f"{self.source.label} uses pickle protocol {version}, which is newer than 5. "
                "Save it again with protocol=5."
            )

    def refuse_buffer(self) -> None:
        raise UnsupportedError(
            f"{self.source.label} is a pickle whose arrays were kept outside it. "
            "Save it again without buffer_callback."
        )


def _decimal(line: bytes) -> int:
    if len(line) > 4000:
        raise ValueError("parsing this many digits takes quadratic time")
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


def _python2_literal(line: bytes) -> str:
    return line[1:-1].decode("unicode-escape")


_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}
_RARE: dict[int, Callable[[_Machine], object]] = {
    0x80: _Machine.check_protocol,  # PROTO
    0x95: lambda m: m.take(8),  # FRAME
    0x4A: lambda m: m.push(m.number(_I4, 4)),  # BININT
    0x47: lambda m: m.push(m.number(_F8, 8)),  # BINFLOAT
    0x8A: lambda m: m.push_long(m.take(1)[0]),  # LONG1
    0x8B: lambda m: m.push_long(m.number(_U4, 4)),  # LONG4
    0x58: lambda m: m.push_text(m.number(_U4, 4)),  # BINUNICODE
    0x8D: lambda m: m.push_text(m.number(_U8, 8)),  # BINUNICODE8
    0x43: lambda m: m.push_bytes(m.take(1)[0]),  # SHORT_BINBYTES
    0x42: lambda m: m.push_bytes(m.number(_U4, 4)),  # BINBYTES
    0x8E: lambda m: m.push_bytes(m.number(_U8, 8)),  # BINBYTES8
    0x96: lambda m: m.push_bytes(m.number(_U8, 8)),  # BYTEARRAY8
    0x55: lambda m: m.push_python2_string(m.take(1)[0]),  # SHORT_BINSTRING
    0x54: lambda m: m.push_python2_string(m.number(_I4, 4)),  # BINSTRING
    0x87: lambda m: m.push(tuple(m.last(3))),  # TUPLE3
    0x5D: lambda m: m.push([]),  # EMPTY_LIST
    0x6C: lambda m: m.push(m.since_mark()),  # LIST
    0x61: lambda m: m.append(m.last(1)),  # APPEND
    0x65: lambda m: m.append(m.since_mark()),  # APPENDS
    0x7D: lambda m: m.push({}),  # EMPTY_DICT
    0x64: lambda m: m.push_dict(m.since_mark()),  # DICT
    0x73: lambda m: m.set_items(m.last(2)),  # SETITEM
    0x75: lambda m: m.set_items(m.since_mark()),  # SETITEMS
    0x8F: lambda m: m.push_set([]),  # EMPTY_SET
    0x90: lambda m: m.add_members(m.since_mark()),  # ADDITEMS
    0x91: lambda m: m.push_set(m.since_mark(), frozen=True),  # FROZENSET
    0x63: lambda m: m.push_global(m.line().decode(), m.line().decode()),  # GLOBAL
    0x93: lambda m: m.push_global(*m.last(2)),  # STACK_GLOBAL
    0x81: lambda m: m.push_call(*m.last(2)),  # NEWOBJ
    0x92: lambda m: m.push_call(*m.last(3)),  # NEWOBJ_EX
    0x62: _Machine.build,  # BUILD
    0x31: _Machine.since_mark,  # POP_MARK
    0x32: lambda m: m.push(m.stack[-1]),  # DUP
    0x97: _Machine.refuse_buffer,  # NEXT_BUFFER
    0x98: lambda m: None,  # READONLY_BUFFER
    0x82: lambda m: m.push_global("copyreg", f"extension {m.take(1)[0]}"),  # EXT1
    0x83: lambda m: m.push_global("copyreg", f"extension {m.number(_U2, 2)}"),  # EXT2
    0x84: lambda m: m.push_global("copyreg", f"extension {m.number(_I4, 4)}"),  # EXT4
    # The rest belong to protocols 0 and 1.
    0x49: lambda m: m.push(_decimal(m.line())),  # INT
    0x4C: lambda m: m.push(_decimal(m.line())),  # LONG
    0x46: lambda m: m.push(float(m.line())),  # FLOAT
    0x53: lambda m: m.push(_python2_literal(m.line())),  # STRING
    0x56: lambda m: m.push(m.line().decode("raw-unicode-escape")),  # UNICODE
    0x70: lambda m: m.put(_decimal(m.line())),  # PUT
    0x67: lambda m: m.push(m.memo[_decimal(m.line())]),  # GET
    0x50: lambda m: m.push(Record(PERSISTENT, (m.line().decode(),))),  # PERSID
    0x69: lambda m: m.push_old_instance(Global(m.line().decode(), m.line().decode())),  # INST
    0x6F: _Machine.push_old_instance,  # OBJ
}
