"""Rewrites and graphs as text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from edgemeter.records.durations import ms
from edgemeter.records.errors import printable, some
from edgemeter.records.quantities import MB
from edgemeter.records.results.graph_listing import GraphListing
from edgemeter.records.results.inspection import Port
from edgemeter.records.results.preparation import Check, Preparation, TradeOff
from edgemeter.reports.terminal import short, table
from edgemeter.reports.views import TOP, Table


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
    if found.accuracy_before and found.accuracy_after:
        both = " -> ".join(_share(x.value, x.low, x.high) for x in (found.accuracy_before, found.accuracy_after))
        rows.append(("accuracy", f"{both}, on {found.accuracy_after.samples} labelled samples"))
    if found.calibration:
        rows.append(("calibration", found.calibration))
    if found.latency_before_ms and found.latency_after_ms:
        ratio = found.latency_after_ms / found.latency_before_ms
        rows.append(
            ("latency", f"{ms(found.latency_before_ms)} -> {ms(found.latency_after_ms)}, {ratio:.2f} times as long")
        )
        rows.append(
            ("predicted by", f"{found.predictor} ({found.setup})") if found.predictor else ("setup", str(found.setup))
        )
    if found.initializer:
        rows.append(("initializer", found.initializer))
    lines = [printable(f"wrote {found.output}"), *table([*rows, *(("note", note) for note in found.notes)], "<<")]
    if len(found.trade_offs) > 2:
        lines += ["", *trade_off_lines(found.trade_offs)]
    errors = [(short(each.name), each.op, f"{each.error:.2%}", each.step) for each in found.layer_errors[:TOP]]
    return lines + (["", *table([("layer", "op", "error alone", "step"), *errors], "<<><")] if errors else [])


def trade_off_table(points: Sequence[TradeOff]) -> Table:
    """The first point is the float model. A column that none has is left out."""
    original = points[0]

    def cells(number: int, point: TradeOff) -> dict[str, str]:
        agreed, accuracy = point.agreement, point.accuracy
        speed = original.latency_ms and point.latency_ms and original.latency_ms / point.latency_ms
        return {
            "form": f"{number}. {point.change}{' (written)' * point.chosen}" if number else point.change,
            "agreement (90% interval)": _share(agreed, point.agreement_low, point.agreement_high) if number else "",
            "accuracy": _share(accuracy.value, accuracy.low, accuracy.high) if accuracy else "",
            "size": _size(point.bytes),
            "latency": ms(point.latency_ms) if point.latency_ms else "",
            "speed": f"{speed:.2f}x" if speed else "",
        }

    rows = [cells(*each) for each in enumerate(points)]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    body = [[row[name] for name in columns] for row in rows]
    return Table("Trade-off", columns, body, "<" + ">" * (len(columns) - 1), cuts_names=False)


def command_table(points: Sequence[TradeOff]) -> Table:
    rows = [(f"{number}.", each.command) for number, each in enumerate(points) if each.command]
    return Table("The command that writes each", ("form", "command"), rows, "<<", cuts_names=False)


def trade_off_lines(points: Sequence[TradeOff]) -> list[str]:
    shown = trade_off_table(points)
    commands = [printable(f"  {number} {command}") for number, command in command_table(points).rows]
    return [*table([shown.columns, *shown.rows], shown.align), "", *commands]


def _share(value: float | None, low: float | None, high: float | None) -> str:
    interval = "" if low is None or high is None else f" ({100 * low:.1f} to {100 * high:.1f})"
    return "" if value is None else f"{value:.1%}{interval}"


def _agreement(check: Check) -> str:
    meaning = {
        "classifier": "of the samples keep their top class",
        "detector": "of the best detections are still found",
        "embedding": "is the mean cosine similarity of the outputs",
    }
    seen = "calibration saw none of them" if check.held_out else "they also calibrated it"
    interval = f"90% interval {check.agreement_low:.1%} to {check.agreement_high:.1%}"
    return f"{check.agreement:.1%} {meaning[check.task or '']} ({interval}; {check.samples} samples; {seen})"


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
