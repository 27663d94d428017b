"""The header of a GGUF file: its metadata, and each tensor's name, shape, type and place."""

import struct
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from edgemeter.formats.language.decoder import Weights
from edgemeter.formats.tflite.flatbuffer import Bytes
from edgemeter.graph.dtypes import DTYPES
from edgemeter.graph.model import DamagedModel, PastLimit, checked_shape

MAGIC = b"GGUF"
MAX_ENTRIES = 1 << 16  # keys, or tensors
MAX_STRINGS = 1 << 22  # in all of a file's lists, such as its vocabulary
ALIGNMENT = 32
UNKNOWN_TYPE = "unknown"  # for a type number of a later llama.cpp

TYPE_NUMBERS = {"float32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "q2_k": 10, "q3_k": 11}
TYPE_NUMBERS |= {"q4_k": 12, "q5_k": 13, "q6_k": 14, "iq2_xxs": 16, "iq2_xs": 17, "iq3_xxs": 18, "iq1_s": 19}
TYPE_NUMBERS |= {"iq4_nl": 20, "iq3_s": 21, "iq2_s": 22, "iq4_xs": 23, "iq1_m": 29, "bf16": 30, "tq1_0": 34}
TYPE_NUMBERS |= {"tq2_0": 35, "mxfp4": 39, "nvfp4": 40, "q1_0": 41}

_TYPES = {number: name for name, number in TYPE_NUMBERS.items()}
_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _LIST = range(4, 10)
_SCALARS = {kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?  Qqd") if code != " "}
_LENGTH = struct.Struct("<Q")
_ABSURD_COUNT = 1 << 24  # which only damage explains
_LONGEST_KEPT = 4096  # of a list or a string. Longer ones are vocabularies and templates

Value = int | float | str | tuple[int, ...]  # of the metadata that edgemeter writes


class Header(NamedTuple):
    metadata: dict[str, Any]
    weights: dict[str, Weights]
    size: int  # of the whole file that it describes


def stored_bytes(weights: Weights) -> int:
    dtype = DTYPES[weights.dtype]
    return prod(weights.shape) // dtype.block_elements * int(dtype.block_bytes)


class _Cursor:
    def __init__(self, data: Bytes) -> None:
        self.data, self.at, self.strings = data, len(MAGIC), 0

    def number(self, kind: int = 10) -> Any:
        (found,) = _SCALARS[kind].unpack_from(self.data, self.at)
        self.at += _SCALARS[kind].size
        return found

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            length = self.number()
            self.at += length
            kept = self.data[self.at - length : self.at] if length <= _LONGEST_KEPT else b""
            return bytes(kept).decode(errors="replace")
        if kind != _LIST:
            return self.number(kind)
        kind, count = self.number(_UINT32), self.number()
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= _LONGEST_KEPT:
            return [self.number(kind) for _ in range(count)]
        else:
            self.at += count * _SCALARS[kind].size
        return None

    def _skip_strings(self, count: int) -> None:
        self.strings += count
        if self.strings > MAX_STRINGS:
            raise PastLimit(f"its header lists more than {MAX_STRINGS:,} strings")
        at, data, unpack = self.at, self.data, _LENGTH.unpack_from
        for _ in range(count):
            at += 8 + unpack(data, at)[0]
        self.at = at

    def tensor(self) -> tuple[str, Weights, int]:
        name, rank = self.value(_STRING), self.number(_UINT32)
        if not 1 <= rank <= 4:
            raise DamagedModel(f"{name[:60]} has {rank} axes")
        shape, kind = checked_shape([self.number() for _ in range(rank)][::-1]), self.number(_UINT32)
        dtype = _TYPES.get(kind, UNKNOWN_TYPE)
        if not all(shape) or shape[-1] % DTYPES[dtype].block_elements:
            raise DamagedModel(f"{name[:60]} is empty, or its rows are not whole blocks")
        return name, Weights(shape, dtype), self.number()


def read_header(data: Bytes) -> Header:
    cursor = _Cursor(data)
    try:
        if data[: len(MAGIC)] != MAGIC or (version := cursor.number(_UINT32)) not in (2, 3):
            raise DamagedModel("it is not of version 2 or 3, in little-endian order")
        tensors, keys = cursor.number(), cursor.number()
        if max(tensors, keys) >= _ABSURD_COUNT:
            raise DamagedModel(f"its header of version {version} states {tensors:,} tensors and {keys:,} keys")
        if max(tensors, keys) > MAX_ENTRIES:
            raise PastLimit(f"its header lists more than {MAX_ENTRIES:,} tensors or keys")
        metadata = {cursor.value(_STRING): cursor.value(cursor.number(_UINT32)) for _ in range(keys)}
        listed = [cursor.tensor() for _ in range(tensors)]
    except (struct.error, OverflowError) as error:
        raise DamagedModel("its header runs past the end of the file") from error
    except KeyError as error:
        raise DamagedModel(f"its header has a value of the type number {error}") from error
    alignment = metadata.get("general.alignment", ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or len({name for name, *_ in listed}) < len(listed):
        raise DamagedModel("its alignment is no positive number, or two tensors have one name")
    ends = (offset + stored_bytes(weights) * (weights.dtype != UNKNOWN_TYPE) for _, weights, offset in listed)
    end = max(ends, default=0)
    size = cursor.at + (-cursor.at % alignment + end if listed else 0)
    return Header(metadata, {name: weights for name, weights, _ in listed}, size)


def header_bytes(metadata: Mapping[str, Value], weights: Mapping[str, Weights]) -> bytes:
    """The tensors' data follows in this order, each padded to the alignment."""

    def text(value: str) -> bytes:
        return _LENGTH.pack(len(encoded := value.encode())) + encoded

    def typed(value: Value) -> bytes:
        if isinstance(value, str):
            return struct.pack("<I", _STRING) + text(value)
        if isinstance(value, tuple):
            kind, code = (_BOOL, "?") if isinstance(value[0], bool) else (_INT32, "i")
            return struct.pack(f"<IIQ{len(value)}{code}", _LIST, kind, len(value), *value)
        kind = _FLOAT32 if isinstance(value, float) else _UINT32
        return struct.pack("<I", kind) + _SCALARS[kind].pack(value)

    parts, offset = [MAGIC, struct.pack("<IQQ", 3, len(weights), len(metadata))], 0
    for key, value in metadata.items():
        parts += text(key), typed(value)
    for name, each in weights.items():
        rank = len(each.shape)
        parts += text(name), struct.pack(f"<I{rank}QIQ", rank, *each.shape[::-1], TYPE_NUMBERS[each.dtype], offset)
        offset += stored_bytes(each) + -stored_bytes(each) % ALIGNMENT
    data = b"".join(parts)
    return data + bytes(-len(data) % ALIGNMENT)
