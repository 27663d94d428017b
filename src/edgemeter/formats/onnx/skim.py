"""Copy an ONNX file's structure and leave its weights behind.

Protobuf parsers read a message whole, so the large fields are cut out at the wire level first.
"""

from collections.abc import Iterator

from edgemeter.formats.tflite.flatbuffer import Bytes, step_over
from edgemeter.graph.model import MAX_NESTING, DamagedModel, PastLimit, check_count

SMALL_BYTES = 2048
STRIPPED = "edgemeter:stripped:"  # a cut tensor's doc_string: this, then the offset of its bytes

# For each message that can hold a tensor: field number -> the field's message type.
_CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_TENSOR_DATA = frozenset((4, 5, 6, 7, 9, 10, 11))
_DOC_STRING = 12


def skim(data: Bytes) -> bytes:
    return _message(data, 0, len(data), "model", 0)


def _field(number: int, payload: bytes) -> bytes:
    """One length-delimited protobuf field."""
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _message(data: Bytes, start: int, end: int, kind: str, depth: int) -> bytes:
    if depth > 3 * MAX_NESTING:
        raise PastLimit(f"subgraphs nest more than {MAX_NESTING} deep")
    parts, offset, nodes = [], None, 0
    for number, begin, payload, stop in _fields(data, start, end):
        if kind == "graph" and number == 1:
            check_count(nodes := nodes + 1)
        if kind == "tensor":
            if number in _TENSOR_DATA:
                offset = payload if offset is None else offset
                step_over(data, stop - payload)
            else:
                parts.append(data[begin:stop])
        elif stop - payload > SMALL_BYTES and number in _CHILDREN[kind]:
            parts.append(_field(number, _message(data, payload, stop, _CHILDREN[kind][number], depth + 1)))
        else:
            parts.append(data[begin:stop])
    if offset is not None:
        parts.append(_field(_DOC_STRING, f"{STRIPPED}{offset}".encode()))
    return b"".join(parts)


def _fields(data: Bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, start, start of payload, and end."""
    while at < end:
        begin = at
        tag, payload = _read_varint(data, at)
        wire = tag & 7
        if wire == 0:
            at = _read_varint(data, payload)[1]
        elif wire == 2:
            length, payload = _read_varint(data, payload)
            at = payload + length
        elif wire in (1, 5):
            at = payload + (8 if wire == 1 else 4)
        else:
            raise DamagedModel("not a protobuf message")
        if at > end or tag < 8:
            raise DamagedModel("data runs past the end of the file")
        yield tag >> 3, begin, payload, at


def _read_varint(data: Bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, min(70, 7 * (len(data) - at)), 7):
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise DamagedModel("data runs past the end of the file" if at >= len(data) else "not a protobuf message")


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes(out) + bytes((value,))
