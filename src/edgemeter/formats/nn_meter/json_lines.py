"""JSON Lines of models, as in nn-Meter's benchmark: each line has an `id`, a `graph` in its IR, and latencies."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from edgemeter.formats.table import COLUMNS, column_to_ms
from edgemeter.records.documents import decode_json
from edgemeter.records.errors import EdgemeterError, brief, some
from edgemeter.records.files import COMMENT_MARKS, StrPath, decode_unicode, open_input, text_lines


class Entry(NamedTuple):
    """One line, decoded."""

    path: StrPath
    line: int
    name: str
    fields: dict[str, Any]

    def ir(self) -> Mapping[str, Any]:
        graph = self.fields.get("graph")
        if not isinstance(graph, dict):
            raise EdgemeterError(self.path, f"line {self.line} has no `graph`", "Give nn-Meter's IR under that key")
        return graph

    def latency_ms(self, column: str) -> float | None:
        """None where the line has no figure, or a null."""
        value = self.fields.get(column)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e12:
            cause = f"line {self.line}: {brief(repr(value), 40)} is not a latency"
            raise EdgemeterError(self.path, cause, "Write a positive number, or null")
        return float(value) * column_to_ms(column)

    def column(self, wanted: str | None, guess: str | None) -> str:
        """The key that holds the latency: the one asked for, else `latency_ms`, `guess` or the only one."""
        keys = [key for key in self.fields if key not in ("id", "graph")]
        for key in [wanted] if wanted else [*COLUMNS, guess, *(keys if len(keys) == 1 else [])]:
            if key is not None and key in keys:
                return key
        if not keys:
            raise EdgemeterError(self.path, f"line {self.line} has no latency", "Add one under the key `latency_ms`")
        cause = f"no key is called {wanted!r}" if wanted else "several keys could hold the latency"
        raise EdgemeterError(self.path, cause, f"Use --column with one of: {some(keys, 10)}")


_FIELDS = dict[str, Any]


def is_json_lines(path: StrPath) -> bool:
    """Whether the file's first line is such an entry."""
    with open_input(path) as file:
        if not decode_unicode(file.read(256)).lstrip().startswith(("{", *COMMENT_MARKS)):
            return False
    for _, line in text_lines(path):
        if not _is_filler(line):
            try:
                fields = decode_json(line, _FIELDS) if '"graph"' in line else {}
            except msgspec.DecodeError:
                return str(path).lower().endswith((".jsonl", ".ndjson"))
            return "graph" in fields and not _is_node(fields["graph"])
    return False


def _is_node(value: object) -> bool:
    """IR saved on one line may have a node called `graph`."""
    return isinstance(value, dict) and "inbounds" in value


def _is_filler(line: str) -> bool:
    return line[:1] != "{" and (not line.strip() or line.lstrip().startswith(COMMENT_MARKS))


class Line(NamedTuple):
    """One line, not yet decoded."""

    path: str
    number: int
    text: str

    def entry(self) -> Entry:
        try:
            fields = decode_json(self.text, _FIELDS)
        except msgspec.DecodeError as error:
            raise _damaged(self.path, self.number, error) from error
        return Entry(self.path, self.number, str(fields.get("id", f"{self.path}:{self.number}")), fields)

    def named_ir(self) -> tuple[str, Mapping[str, Any]]:
        with suppress(msgspec.DecodeError, RecursionError):  # a stream of models is bound by this decoding
            whole = _WHOLE.decode(self.text)
            return str(whole.id), whole.graph
        entry = self.entry()
        return entry.name, entry.ir()


class _Whole(msgspec.Struct):
    id: str | int
    graph: dict[str, Any]


_WHOLE = msgspec.json.Decoder(_Whole)


def holds_many(model: object) -> bool:
    """Whether this is a JSON Lines file of models."""
    return isinstance(model, str | os.PathLike) and os.path.isfile(model) and is_json_lines(model)


def lines_among(path: StrPath, numbered: Iterable[tuple[int, str]]) -> Iterator[Line]:
    return (Line(os.fspath(path), number, text) for number, text in numbered if not _is_filler(text))


def read_entries(path: StrPath) -> Iterator[Entry | EdgemeterError]:
    """Streams. A bad line gives its error in its place."""
    for line in lines_among(path, text_lines(path)):
        try:
            yield line.entry()
        except EdgemeterError as error:
            yield error


def _damaged(path: StrPath, line: int, error: Exception) -> EdgemeterError:
    return EdgemeterError(
        path, f"line {line} is not a JSON object ({brief(error, 80)})", "Write one model on each line"
    )
