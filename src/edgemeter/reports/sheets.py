"""The table of a result, for a page or a spreadsheet: layers, or for many models the models."""

import csv
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import asdict, astuple

from edgemeter.diagnosis.layers import Result, layers_of, op_type
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import printable
from edgemeter.records.results.advice import Advice, Option
from edgemeter.records.results.comparison import Comparison
from edgemeter.records.results.evaluation import Evaluation
from edgemeter.records.results.explanation import Explanation

Cell = str | float | None

_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class Sheet(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def flat(record: Any) -> dict[str, Cell]:
    """Its plain fields, with its named dimensions and its Setup's fields among them."""
    fields = asdict(record)
    setup = asdict(fields["setup"]) if fields.get("setup") else {}
    every = {"model": fields["model"], **fields.get("dims", {}), "threads": setup.get("threads"), **fields}
    every |= {key: value for key, value in setup.items() if key not in every}
    return {key: value for key, value in every.items() if isinstance(value, str | int | float)}


def sheet_of(record: Result | Evaluation | Explanation | Comparison | Advice | list[Result]) -> Sheet:
    if isinstance(record, list):
        points = list(map(flat, record))
        names = list({name: None for point in points for name in point})
        return Sheet("Points", names, [[point.get(name) for name in names] for point in points])
    if isinstance(record, Comparison):
        changed = [(c.name, c.kind, c.op, c.base_ms, c.new_ms, c.new_ms - c.base_ms) for c in record.changes]
        return Sheet("Changes", ("name", "kind", "op", "base_ms", "new_ms", "gap_ms"), changed)
    if isinstance(record, Advice):
        return Sheet("Options", Option.__struct_fields__, list(map(astuple, record.options)))
    if isinstance(record, Evaluation):
        scored = [(m.model, m.measured_ms, m.latency_ms, m.low_ms, m.high_ms, m.error) for m in record.models]
        return Sheet("Models", ("model", "measured_ms", "predicted_ms", "low_ms", "high_ms", "error"), scored)
    if isinstance(record, Explanation):
        title, pairs = next(
            (each for each in (("Models", record.models), ("Layers", record.layers)) if each[1]),
            ("Op types", record.op_types),
        )
        rows = [(p.name, p.op, p.a_ms, p.b_ms, p.gap_ms, p.b_ms / p.a_ms if p.a_ms and p.b_ms else None) for p in pairs]
        columns = ("name", "op", "a_ms", "b_ms", "gap_ms", "ratio")
        if title == "Layers":
            return Sheet(title, columns, rows)
        return Sheet(title, columns[:1] + columns[2:], [row[:1] + row[2:] for row in rows])
    layers = layers_of(record)
    total = sum(layer.latency_ms for layer in layers) or 1.0
    timed = [
        (i, each.name.strip(), op_type(each), each.latency_ms, each.latency_ms / total)
        for i, each in enumerate(layers, 1)
    ]
    if isinstance(record, Prediction):
        sizes = ((kernel.module, "x".join(map(str, kernel.shape or ())), kernel.macs) for kernel in record.kernels)
        rows_with_sizes = [(*row, *more) for row, more in zip(timed, sizes, strict=True)]
        return Sheet(
            "Layers", ("order", "name", "op", "latency_ms", "share", "module", "shape", "macs"), rows_with_sizes
        )
    return Sheet("Layers", ("order", "name", "op", "latency_ms", "share"), timed)


def to_csv(sheet: Sheet) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([sheet.columns, *([_inert(cell) for cell in row] for row in sheet.rows)])
    return text.getvalue().encode(errors="backslashreplace")


def _inert(cell: Cell) -> Cell:
    """A spreadsheet would run text that starts like a formula, also after a semicolon where that is its separator."""
    if not isinstance(cell, str):
        return cell if cell is None else float(f"{cell:.6g}") if isinstance(cell, float) else cell
    parts = " ".join(printable(cell).split()).split(";")
    return ";".join("'" + part if part.lstrip(' "').startswith(_FORMULA) else part for part in parts)
