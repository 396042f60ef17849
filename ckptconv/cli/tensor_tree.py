"""`inspect --tensors`: names as a tree, in which numbered layers that are alike are shown once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ckptconv.cli import terminal
from ckptconv.commands.inspect_report import TensorInfo

_MOST_DEPTH = 20


@dataclass
class _Node:
    info: TensorInfo | None = None
    children: dict[str, _Node] = field(default_factory=dict)


def show(tensors: Mapping[str, TensorInfo]) -> None:
    root = _Node()
    for name, info in tensors.items():
        node = root
        for part in name.split(".", _MOST_DEPTH):
            node = node.children.setdefault(part, _Node())
        node.info = info
    numbers = ["min", "max", "mean", "std"]
    terminal.table(["  tensor", "shape", "dtype", *numbers, ""], list(_rows(root, "  ")), numbers)


def _folded(node: _Node) -> Iterator[tuple[str, _Node]]:
    """With --check, each tensor has its own statistics, and so none are alike."""
    items = list(node.children.items())
    if not all(name.isascii() and name.isdigit() and len(name) < 10 for name, _ in items):
        yield from items
        return
    ordered = enumerate(sorted(items, key=lambda item: int(item[0])))

    def likeness(entry: tuple[int, tuple[str, _Node]]) -> Any:
        return int(entry[1][0]) - entry[0], entry[1][1]

    for _, group in groupby(ordered, likeness):
        (first, child), *rest = (item for _, item in group)
        yield f"{{{first}..{rest[-1][0]}}}" if rest else first, child


def _rows(node: _Node, indent: str) -> Iterator[list[str]]:
    for name, child in _folded(node):
        while not child.info and len(inner := list(_folded(child))) == 1:
            name, child = f"{name}.{inner[0][0]}", inner[0][1]
        yield [indent + name, *_cells(child.info)]
        yield from _rows(child, indent + "  ")


def _cells(info: TensorInfo | None) -> list[str]:
    if not info:
        return [""] * 7
    found = info.statistics
    numbers = (found.min, found.max, found.mean, found.std) if found else (None,) * 4
    remarks = [f"= {info.tied_to}"] if info.tied_to else []
    remarks += (
        [f"{n:,} {kind}" for kind, n in (("NaN", found.nan), ("inf", found.inf)) if n]
        if found
        else []
    )
    return [
        str(list(info.shape)),
        info.dtype,
        *("" if n is None else f"{n:.3g}" for n in numbers),
        ", ".join(remarks),
    ]
