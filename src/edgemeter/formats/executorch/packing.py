"""Writing FlatBuffers tables that are given as plain data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flatbuffers
import numpy as np


class Scalar(NamedTuple):
    kind: str  # as the library names it, such as `Uint8` or `Float64`
    value: float


# By each field's place in the schema. An `int` is one of 32 bits, an array a vector, and a list a vector of tables.
Fields = Mapping[int, Any]


def union(kind: int, member: Fields) -> dict[int, Any]:
    """The first two fields of a table that holds a union."""
    return {0: Scalar("Uint8", kind), 1: member}


def packed(root: Fields, identifier: bytes) -> bytes:
    builder = flatbuffers.Builder(1 << 14)
    builder.Finish(_table(builder, root), identifier)
    return bytes(builder.Output())


def _table(builder: Any, fields: Fields) -> int:
    offsets = {slot: _outside(builder, value) for slot, value in fields.items() if not isinstance(value, int | Scalar)}
    builder.StartObject(max(fields, default=-1) + 1)
    for slot, value in fields.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        elif isinstance(value, Scalar):
            getattr(builder, f"Prepend{value.kind}Slot")(slot, value.value, 0)
        else:
            builder.PrependUint32Slot(slot, value, 0)
    return int(builder.EndObject())


def _outside(builder: Any, value: Any) -> int:
    if isinstance(value, str):
        return int(builder.CreateString(value))
    if isinstance(value, np.ndarray):
        return int(builder.CreateNumpyVector(value))
    if not isinstance(value, list):
        return _table(builder, value)
    tables = [_table(builder, each) for each in value]
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    return int(builder.EndVector())


class Blob:
    """Arrays end to end, each aligned for vector loads."""

    _ALIGNMENT = 64

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.size = 0

    def add(self, *parts: Any) -> int:
        """Returns where they start."""
        start = self.size
        length = sum(memoryview(each).nbytes for each in parts)
        padding = -length % self._ALIGNMENT
        self.parts += (*parts, bytes(padding))
        self.size += length + padding
        return start
