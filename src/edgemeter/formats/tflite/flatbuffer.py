"""Bounds-checked reading of FlatBuffers tables.

The generated TFLite schema takes longer to import than a whole prediction takes, and checks no bounds.
"""

import mmap
from collections.abc import Iterator
from struct import calcsize, unpack_from
from typing import Any

from edgemeter.graph.model import DamagedModel

Bytes = bytes | mmap.mmap

_LARGE_BYTES = 1 << 18


def step_over(data: Bytes, size: int) -> None:
    """Let go of the pages read so far, after so many bytes of weights. Linux maps up to 2 MB for each byte read."""
    if size > _LARGE_BYTES and isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)


class Table:
    """Fields are addressed by their position in the schema. Damage raises DamagedModel or struct.error."""

    __slots__ = ("_at", "_data", "_fields")

    def __init__(self, data: Bytes, at: int) -> None:
        vtable = at - unpack_from("<i", data, at)[0]
        if vtable < 0:
            raise DamagedModel("a table lies outside the file")
        count = min(max(unpack_from("<H", data, vtable)[0] // 2 - 2, 0), 32)
        self._data, self._at = data, at
        self._fields: tuple[int, ...] = unpack_from(f"<{count}H", data, vtable + 4)

    def _field(self, slot: int) -> int:
        offset = self._fields[slot] if slot < len(self._fields) else 0
        return self._at + offset if offset else 0

    def _target(self, slot: int) -> int:
        at = self._field(slot)
        return at + int(unpack_from("<I", self._data, at)[0]) if at else 0

    def scalar(self, slot: int, code: str, default: int = 0) -> Any:
        at = self._field(slot)
        return unpack_from("<" + code, self._data, at)[0] if at else default

    def table(self, slot: int) -> "Table | None":
        at = self._target(slot)
        return Table(self._data, at) if at else None

    def span(self, slot: int, item_bytes: int = 1) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        at = self._target(slot)
        if not at:
            return 0, 0
        count = unpack_from("<I", self._data, at)[0]
        if at + 4 + count * item_bytes > len(self._data):
            raise DamagedModel("data runs past the end of the file")
        return at + 4, count

    def vector(self, slot: int, code: str, limit: int = 1 << 22) -> tuple[Any, ...]:
        start, count = self.span(slot, calcsize(code))
        return unpack_from(f"<{min(count, limit)}{code}", self._data, start) if count else ()

    def text(self, slot: int) -> str:
        start, count = self.span(slot)
        return self._data[start : start + min(count, 1 << 16)].decode("utf-8", "replace")

    def texts(self, slot: int) -> Iterator[str]:
        for at in self._offsets(slot):
            size = min(unpack_from("<I", self._data, at)[0], 1 << 16)
            yield self._data[at + 4 : at + 4 + size].decode("utf-8", "replace")

    def tables(self, slot: int) -> list["Table"]:
        return list(self.each_table(slot))

    def each_table(self, slot: int) -> Iterator["Table"]:
        return (Table(self._data, at) for at in self._offsets(slot))

    def _offsets(self, slot: int) -> Iterator[int]:
        """Where each item of a vector of tables or strings begins."""
        start, _ = self.span(slot, 4)
        return (start + 4 * i + step for i, step in enumerate(self.vector(slot, "I")))


def root(data: Bytes) -> Table:
    return Table(data, unpack_from("<I", data, 0)[0])
