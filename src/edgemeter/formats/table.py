"""Tables of measured latencies, as spreadsheets and people save them."""

import csv
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from edgemeter.records.errors import EdgemeterError, brief, notify, some
from edgemeter.records.files import StrPath, plain_lines, read_text

_DELIMITERS = ",;\t|"
COLUMNS = ("latency_ms", "latency_us")
_UNITS = {"ms": 1.0, "us": 0.001, "μs": 0.001, "ns": 1e-6, "s": 1000.0}
_HEADER_WITHIN = 50  # lines
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FIGURE = re.compile(r"[+.,]?[0-9][0-9.,e+\s'-]*(?:[mµμun]?s)?$", re.IGNORECASE)
_OPTIONAL = ("dims", "precision", "energy_mj")
_PRECISIONS = {name: name for name in ("fp32", "fp16", "int8", "dynamic", "int4")}
_PRECISIONS |= {"float": "fp32", "float32": "fp32", "float16": "fp16", "uint8": "int8", "w8a8": "int8"}
_SUMMARY_ROWS = frozenset(("total", "totals", "sum", "mean", "average", "median"))


class Row(NamedTuple):
    model: str  # a path relative to the table, or an id
    latency_ms: float | None
    dims: dict[str, int] = {}
    precision: str | None = None  # that a float model was converted to
    energy_mj: float | None = None


class _Measure(NamedTuple):
    """What a column of numbers holds, and the units that a cell may end in, with their factors."""

    what: str
    units: dict[str, float]


_LATENCY = _Measure("a latency", _UNITS)
_ENERGY = _Measure("an energy", {"mj": 1.0, "uj": 0.001, "μj": 0.001, "j": 1000.0})


def column_to_ms(name: str) -> float:
    """What a column's values are multiplied by. They are in ms unless its name ends in another unit."""
    unit = re.search(r"_(us|ns)$|(?:latency|time)_(s)$|_(s)ec(?:onds)?$", _name(name))
    return _UNITS[unit[unit.lastindex or 0]] if unit else 1.0


def read_table(path: StrPath, column: str | None = None) -> list[Row]:
    """A CSV with a `model` column and `latency_ms` or `latency_us`. Another `column` may have gaps.

    The columns `dims`, `precision` and `energy_mj` may be there too, and may have gaps.
    """
    lines = _lines(read_text(path))
    start, delimiter, names = _header(path, lines, (_name(column),) if column else COLUMNS)
    columns = [name for name in names if name in ((_name(column),) if column else COLUMNS)]
    if len(columns) > 1 or names.count("model") > 1:
        raise EdgemeterError(path, "more than one model or latency column", "Keep one of each")
    if twice := [name for name in _OPTIONAL if names.count(name) > 1]:
        raise EdgemeterError(path, f"more than one `{twice[0]}` column", "Keep one")
    model_at, latency_at = names.index("model" if "model" in names else "id"), names.index(columns[0])
    cells: list[tuple[int, str, str, dict[str, str]]] = []
    left_out = []
    for number, row in _records(path, lines, start + 1, delimiter, latency_at):
        if not any(row) or list(map(_name, row)) == names:
            continue
        model, value = ((*row, *[""] * len(names))[at] for at in (model_at, latency_at))
        is_aside = row[0].startswith(("#", "```")) or model.lower().rstrip(":") in _SUMMARY_ROWS or set(model) == {"-"}
        if is_aside and not (model and os.path.isfile(Path(path).parent / model) and _FIGURE.match(value)):
            left_out += [f"{brief(model, 40)} on line {number}"] if _FIGURE.match(value) else []
            continue
        if any(row[len(names) :]):
            fix = "Put quotes around a value that holds the separator, such as a decimal comma"
            raise EdgemeterError(path, f"line {number} has more cells than the header", fix)
        if cells or not (_name(value) == columns[0][-2:] or not (_name(value) or model)):  # not a row of units
            cells.append((number, model, value, dict(zip(names, row, strict=False))))
    if not cells:
        cause = (
            f"its rows all look like comments or totals ({some(left_out, 3)})" if left_out else "the table has no rows"
        )
        raise EdgemeterError(path, cause, "Add a line for each model")
    figures = [value for _, _, value, _ in cells] + [others.get("energy_mj", "") for *_, others in cells]
    mark = _decimal_mark(figures, delimiter)
    to_ms = column_to_ms(columns[0])
    rows = [
        Row(
            model=_model(path, number, model),
            latency_ms=_amount(path, number, value, mark, _LATENCY, to_ms) if value or not column else None,
            dims=_dims(path, number, others.get("dims", "")),
            precision=_precision(path, number, others.get("precision", "")),
            energy_mj=_amount(path, number, mj, mark, _ENERGY) if (mj := others.get("energy_mj")) else None,
        )
        for number, model, value, others in cells
    ]
    if left_out:
        notify(f"{os.fspath(path)}: left out as a comment or a total: {some(left_out, 10)}")
    return rows


def _records(
    path: StrPath, lines: list[str], start: int, delimiter: str, latency_at: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells. A quoted cell may span lines, unless that would swallow a row."""
    reader = csv.reader((f"{line}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True)
    first = start

    def is_row(line: str) -> bool:
        return any(_FIGURE.match(cell.strip(' "')) for cell in line.split(delimiter)[latency_at:][:1])

    try:
        for raw in reader:
            spanned = lines[first : start + reader.line_num]
            quoted = [line for cell in raw for line in cell.split("\n")[1:]]
            if len(spanned) > 1 and (sum(map(is_row, spanned)) > 1 or any(map(is_row, quoted))):
                cause = f"line {first + 1} opens a quote that takes in the rows after it"
                raise EdgemeterError(path, cause, "Close that quote, or remove it")
            yield first + 1, [cell.strip(" \t\n\xa0\u200b") for cell in raw]
            first = start + reader.line_num
    except csv.Error as error:
        cause = f"line {first + 1} is not a row of a table ({brief(error)})"
        raise EdgemeterError(path, cause, "Close any open quote there, and save the table as CSV") from error


def has_table_header(text: str) -> bool:
    try:
        return bool(_header("", _lines(text[: 1 << 20]), COLUMNS))
    except EdgemeterError:
        return False


def _lines(text: str) -> list[str]:
    return plain_lines(_COLOUR.sub("", text)).split("\n")


def _name(cell: str) -> str:
    """`Latency (ms)` and `latency_ms` are one name."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", cell).lower().replace("μ", "u")).strip("_")


def _header(path: StrPath, lines: list[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS if len(line) < 1 << 16 and "\0" not in line else ():
            names = list(map(_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if ("model" in names or "id" in names) and not set(wanted).isdisjoint(names):
                return index, delimiter, names
    cause = "no header row with `model` and " + " or ".join(f"`{name}`" for name in wanted)
    raise EdgemeterError(path, cause, "Add one, with commas, semicolons or tabs between the columns")


def _decimal_mark(values: list[str], delimiter: str) -> str | None:
    """None when every value with a mark, such as 1,234, could be read both ways.

    Where commas part the cells, the point is the decimal mark.
    """
    for value in values:
        digits = re.sub(r"[^0-9.,]", "", value)
        marks = re.findall(r"[.,]", digits)
        if len(set(marks)) == 2 or (len(marks) == 1 and not re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", digits)):
            return str(marks[-1])
    return "." if delimiter == "," and not any("," in value for value in values) else None


def _amount(path: StrPath, line: int, value: str, mark: str | None, measure: _Measure, factor: float = 1.0) -> float:
    text = unicodedata.normalize("NFKC", value).lower().strip("' ")
    if unit := re.search(rf"\s*({'|'.join(measure.units)})$", text):
        text = text[: unit.start()]
        factor = measure.units[unit[1]]
    if re.fullmatch(r"\+?[1-9][0-9]{0,2}([ '][0-9]{3})+([.,][0-9]*)?", text):  # spaces that can only group thousands
        text = re.sub("[ ']", "", text)
    if mark is None and re.search(r"[.,]", text):
        cause = f"line {line}: {value!r} could have a decimal mark or a thousands mark"
        raise EdgemeterError(path, cause, "Write the column without thousands marks, and with two or four decimals")
    group = "." if mark == "," else ","
    if re.fullmatch(rf"[1-9][0-9]{{0,2}}([{group}][0-9]{{3}})+([{mark or '.'}][0-9]*)?", text):
        text = text.replace(group, "")
    readable = group not in text and re.fullmatch(r"\+?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?", text)
    amount = float(text.replace(",", ".")) * factor if readable else 0.0
    if not 0 < amount < math.inf:
        raise EdgemeterError(
            path, f"line {line}: {brief(value, 40)!r} is not {measure.what}", "Write a positive number"
        )
    return amount


def _dims(path: StrPath, line: int, cell: str) -> dict[str, int]:
    text = unicodedata.normalize("NFKC", cell)
    pair = r"([^\s,;=]+) *= *([0-9]{1,9})(?![0-9])"
    sizes = {name: int(size) for name, size in re.findall(pair, text)}
    if re.sub(pair, "", text).strip(" ,;") or text.count("=") != len(sizes):
        cause = f"line {line}: {brief(cell, 40)!r} is not the sizes of dimensions"
        raise EdgemeterError(path, cause, "Write them as side=320, or height=240 width=320")
    return sizes


def _precision(path: StrPath, line: int, cell: str) -> str | None:
    if cell and _name(cell) not in _PRECISIONS:
        fix = "Use fp32, fp16, int8, dynamic or int4, or leave it empty"
        raise EdgemeterError(path, f"line {line}: {brief(cell, 40)!r} is not a precision", fix)
    return _PRECISIONS.get(_name(cell))


def _model(path: StrPath, line: int, name: str) -> str:
    if not name or "\0" in name:
        raise EdgemeterError(path, f"line {line} names no model", "Give its path, relative to the table")
    return name
