"""`benchmark_model`'s time per op: as a table, as CSV and as a protobuf message."""

import re
import struct
from collections import Counter, defaultdict
from math import gcd
from typing import Any

from msgspec.structs import replace

from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.measurement import Delegation, Layer

_REGULAR, _INITIAL = "Profiling Info for Regular Benchmark Runs", "Profiling Info for Benchmark Initialization"
_PARTITION = re.compile(r"TfLite\w*Delegate\w*|\w+Delegate(V2)?|DELEGATE|LITERT_(CL|OPENGL|METAL|VULKAN|WEBGPU)")
# Parts of the names that the runtime gives its delegates.
_OWNERS = {name: name for name in ("xnnpack", "nnapi", "gpu", "npu", "hexagon", "coreml")}
_OWNERS |= {"litert_": "gpu", "dispatch": "npu", "armnn": "external"}
_RUN_ORDER = re.compile(r"={3,} Run Order ={3,}")
_FIGURE = r"-?[0-9]{1,15}(?:\.[0-9]*)?(?:e[+-]?[0-9]{1,2})?"
_SHARE = r"-?(?:[0-9.]+(?:e[+-]?[0-9]+)?|nan|inf)%"
_INTERNAL = "DelegateOpInvoke"
_CALLS_SUBGRAPHS = ("WHILE", "IF", "CALL_ONCE", "STABLEHLO_COMPOSITE")


def regular_section(text: str) -> str:
    """The part about inference. A fragment that starts inside the part about initialization has none."""
    if _REGULAR in text:
        return text.partition(_REGULAR)[2]
    return "" if _INITIAL in text or re.search(r"\bAllocateTensors[ \t,]", text) else text


def counts_every_run(text: str) -> bool:
    """LiteRT, from 2.1.2, counts an op's calls over all the runs, and its closing `count` is of rows."""
    return _REGULAR not in text and bool(re.search(r"\[(?:Builtin|Delegate)\]:[0-9]", text))


def text_layers(name: str, text: str, runs: int | None = None) -> list[Layer]:
    """`runs` is the number of all the runs, with those of the warm-up, if the log gives it."""
    tables = [_table(name, part) for part in _RUN_ORDER.split(regular_section(text))[1:]]
    counts = [calls for table in tables for _, calls in table]
    shared = 1 if not (counts and counts_every_run(text)) else runs if runs and runs <= max(counts) else gcd(*counts)
    return _once(
        [
            [replace(row, latency_ms=float(f"{row.latency_ms * calls / shared:.12g}")) for row, calls in table]
            for table in tables
        ]
    )


def _table(name: str, text: str) -> list[tuple[Layer, int]]:
    """Each row with the time of one call, and its count of calls."""
    header, *lines = text.strip().split("\n")
    gap = r"[ \t]*,[ \t]*" if "," in header else r"[ \t]+"
    # A type may hold spaces and commas, so the row is found from the figures in its middle.
    columns = ([_FIGURE] if "start" in header else []) + [
        _FIGURE,
        f"({_FIGURE})",
        _SHARE,
        _SHARE,
        _FIGURE,
        "([0-9]{1,9})",
    ]
    figures = gap.join(columns)
    row = re.compile(f"(?<=[^ \t]){gap}{figures}(?:{gap}|$)")
    layers = []
    for index, line in enumerate(lines):
        if not (match := row.search(line[:1000])):
            if not line.strip() or "===" in line or index == len(lines) - 1:
                break
            if "%" in line:
                cause = f"a row of its op profile is unreadable ({line.strip()[:60]})"
                raise EdgemeterError(name, cause, "Give the output as the tool printed it")
            continue  # another stream's line
        label = re.sub(r"[ \t]+", " ", line[match.end() :].replace("\t", ", " if "," in header else " ")).strip()
        op = " ".join(line[: match.start()].split())
        layers.append((Layer(label, op, float(match[1])), max(int(match[2]), 1)))
    return layers


def _once(tables: list[list[Layer]]) -> list[Layer]:
    """Leave out rows whose time is also inside other rows: a delegate's own table, and ops that call a subgraph."""
    layers = [layer for table in tables for layer in table]
    if any(_PARTITION.fullmatch(layer.op or "") for layer in layers):
        layers = [layer for layer in layers if layer.op != _INTERNAL]
    if sum(any(layer.op != _INTERNAL for layer in table) for table in tables) > 1:
        layers = [layer for layer in layers if layer.op not in _CALLS_SUBGRAPHS]
    return layers


def proto_layers(data: bytes) -> tuple[str | None, list[Layer]] | None:
    """The model's name and its layers. None unless `data` is a BenchmarkProfilingData message.

    It is read by field numbers, since LiteRT's generated module and TensorFlow's can't share a process.
    """
    from google.protobuf.message import DecodeError

    try:
        message = _fields(data)
        profile = _fields(message[3][0])
        parts = [_fields(part)[3] for part in profile[1]] + [_fields(part)[2] for part in profile[2]]
        tables = [sorted(map(_fields, ops), key=lambda op: op[6]) for ops in parts]
        layers = _once([list(map(_proto_layer, table)) for table in tables])
        return (b"".join(message[1]).decode() or None, layers) if layers else None
    except (DecodeError, LookupError, TypeError, ValueError, struct.error):
        return None


def _fields(data: bytes) -> defaultdict[int, list[Any]]:
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    found = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(data)):
        found[field.field_number].append(field.data)
    return found


def _proto_layer(op: defaultdict[int, list[Any]]) -> Layer:
    stat = _fields(op[2][0])
    average, deviation, least, most, total, count = (sum(stat[number]) for number in (3, 4, 6, 7, 8, 9))
    (deviation,) = struct.unpack("<f", struct.pack("<I", deviation))
    scale = max(sum(op[4]), 1) / 1000  # the figures are microseconds for one call
    spread = (least * scale, most * scale, deviation * scale) if count else ()
    return Layer(b"".join(op[5]).decode(), op[1][0].decode(), (total / count if count else average) * scale, *spread)


def is_partition(layer: Layer) -> bool:
    return bool(_PARTITION.fullmatch(layer.op or ""))


def owner_of(kernel: str) -> str | None:
    """The delegate, from the runtime's name for it."""
    return next((name for part, name in _OWNERS.items() if part in kernel.lower()), None)


def profiled_delegation(layers: list[Layer]) -> tuple[str | None, Delegation | None]:
    """The delegate that the rows show, and the ops that ran outside it."""
    partitions = [layer.op or "" for layer in layers if is_partition(layer)]
    marked = (
        (x, is_partition(x) or any(text.startswith("Delegate/") for text in (x.name, x.op or ""))) for x in layers
    )
    outside = [layer for layer, is_delegated in marked if not is_delegated]
    if len(outside) == len(layers):
        return None, None
    names = iter(sorted(filter(None, map(owner_of, partitions)), key="xnnpack".__eq__))  # it takes what others leave
    fallback: dict[str, int | None] = dict(Counter(layer.op or "" for layer in outside))
    return next(names, None if partitions else "xnnpack"), Delegation(
        len(partitions) or None, {}, fallback, None, len(outside)
    )
