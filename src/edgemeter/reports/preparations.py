"""Rewrites and graphs as text."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from edgemeter.records.durations import ms
from edgemeter.records.errors import printable, some
from edgemeter.records.quantities import MB
from edgemeter.records.results.graph_listing import GraphListing
from edgemeter.records.results.inspection import Port
from edgemeter.records.results.preparation import Check, Preparation
from edgemeter.reports.terminal import short, table
from edgemeter.reports.views import TOP


def preparation(found: Preparation) -> list[str]:
    sizes = " -> ".join(_size(each) for each in (found.bytes_before, found.bytes_after) if each is not None)
    rows = [
        *_ports("input", found.inputs),
        *_ports("output", found.outputs),
        ("size", sizes),
        ("check", _check(found.check)),
    ]
    if found.check.agreement is not None:
        rows.append(("agreement", _agreement(found.check)))
    if found.calibration:
        rows.append(("calibration", found.calibration))
    if found.latency_before_ms and found.latency_after_ms:
        ratio = found.latency_after_ms / found.latency_before_ms
        rows.append(
            ("latency", f"{ms(found.latency_before_ms)} -> {ms(found.latency_after_ms)}, {ratio:.2f} times as long")
        )
        rows.append(("setup", str(found.setup)))
    if found.initializer:
        rows.append(("initializer", found.initializer))
    lines = [printable(f"wrote {found.output}"), *table([*rows, *(("note", note) for note in found.notes)], "<<")]
    errors = [
        (short(each.name), each.op, str(each.layers), f"{each.error:.2%}", "float" if each.in_float else "quantized")
        for rank, each in enumerate(found.layer_errors)
        if each.in_float or rank < TOP
    ]
    return lines + (
        ["", *table([("layers", "op", "count", "error alone", "left as"), *errors], "<<>><")] if errors else []
    )


def _agreement(check: Check) -> str:
    meaning = {
        "classifier": "of the samples keep their top class",
        "detector": "of the best detections are still found",
        "embedding": "is the mean cosine similarity of the outputs",
    }
    seen = "calibration saw none of them" if check.held_out else "they also calibrated it"
    return f"{check.agreement:.1%} {meaning[check.task or '']} ({check.samples} samples; {seen})"


def _size(count: int) -> str:
    return f"{count / MB:.2f} MB" if count >= MB else f"{count / 1024:.1f} KB"


def _ports(side: str, ports: Iterable[Port]) -> list[tuple[str, str]]:
    def text(port: Port) -> str:
        shape = (
            "" if port.shape is None else f" [{', '.join('?' if size is None else str(size) for size in port.shape)}]"
        )
        return f"{port.name}  {port.dtype}{shape}" + (
            f", scale {port.scale or 0:g}, zero point {port.zero_point}" if port.scale else ""
        )

    return [(side, text(port)) for port in ports]


def _check(check: Check) -> str:
    if check.obstacle:
        return "not run"
    samples = f"{check.samples} sample{'s' if check.samples > 1 else ''} in {check.runtime}"
    if not check.max_difference:
        return f"the outputs are the same, on {samples}"
    moved = (
        f"output {check.worst_output} moved by up to {100 * (check.scaled_difference or 0):.2g}% of its largest value"
    )
    return f"{moved}, on {samples}. The limit is {100 * check.tolerance:g}%"


def listing(found: GraphListing) -> list[str]:
    nodes = [(node.name, node.op, ", ".join(node.inputs)) for node in found.nodes]
    rows = [*_ports("input", found.inputs), *_ports("output", found.outputs)]
    rows += [("signature", f"{key} is {edge}") for key, edge in found.signature.items()]
    rows += [("gradient", f"{key} of {target}") for key, target in found.gradients.items()]
    for key in ("functions", "variables", "savers", "table_initializers", "quantized"):
        rows += [(key.replace("_", " "), some(list(names), 8))] if (names := getattr(found, key)) else []
    return [
        printable(f"{found.model}: {found.format}, {len(nodes):,} nodes"),
        *table(nodes, "<<<"),
        "",
        *table(rows, "<<"),
    ]


def arrays(results: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, array in results.items():
        lines.append(printable(f"{name}: {dtype_name(array)} {list(array.shape)}"))
        lines += [f"  {printable(line)}" for line in np.array2string(readable(array), threshold=100).split("\n")]
    return lines


def dtype_name(array: Any) -> str:
    return "string" if array.dtype.kind == "O" else str(array.dtype.name)


def readable(array: Any) -> Any:
    """Strings as text, and numbers in a type that JSON has."""
    if array.dtype.kind == "O":
        return np.array([each.decode(errors="backslashreplace") for each in array.flat], str).reshape(array.shape)
    return array if array.dtype.kind in "biuf" else array.astype(str)
