"""The models and latencies that the arguments of a command stand for."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from edgemeter.formats.hub import is_named
from edgemeter.formats.input_shapes import InputShapes, SharedShapes, with_dims
from edgemeter.formats.nn_meter.json_lines import Entry, holds_many, read_entries
from edgemeter.formats.reading import model_file, read_ir_named
from edgemeter.formats.recognising import is_model_file
from edgemeter.formats.table import Row, read_table
from edgemeter.graph.model import Graph
from edgemeter.lowering.quantizers import is_quantized
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath, read_text, sha256
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.loading import Model, load_graph

Source = Model | Measurement


class Reference(NamedTuple):
    graph: Graph
    known: Measurement | None  # None: still to be measured
    precision: str | None = None  # that a float Graph was converted to, before it was timed
    energy_mj: float | None = None


_Pair = tuple[Model | Entry | EdgemeterError, Measurement | Row | None]


def as_list(sources: Any) -> list[Source]:
    """One model, or any number. A framework's container of layers is one model, though it can be iterated."""
    many = isinstance(sources, Iterable) and not isinstance(sources, str | bytes | Mapping) and not callable(sources)
    return list(sources) if many else [sources]


def was_measured(model: object, known: Measurement) -> bool:
    """Whether this is the very file, or folder, that `known` is of."""
    if not (known.sha256 and isinstance(model, str | os.PathLike) and os.path.exists(model)):
        return False
    return sha256(model_file(os.fspath(model))) == known.sha256


def conditions_of(known: Measurement) -> tuple[InputShapes | None, str | None]:
    """The shapes and the signature that it was measured at. Another tool may call the inputs by other names."""
    shapes = known.input_shapes
    return SharedShapes(shapes) if shapes and not known.sha256 else shapes, known.signature


def graphs_in(
    model: Model, shapes: InputShapes | None, signature: str | None
) -> Iterator[tuple[str, Graph | EdgemeterError]]:
    """Each model's name, with its Graph or the reason that it has none. JSON Lines are streamed."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__
    try:
        if not holds_many(model):
            yield name, load_graph(model, shapes, signature)
            return
        for entry in read_entries(name):
            if isinstance(entry, EdgemeterError):
                yield name, entry
                continue
            try:
                yield entry.name, read_ir_named(entry.name, entry.ir(), shapes or {}, signature)
            except EdgemeterError as error:
                yield entry.name, error
    except EdgemeterError as error:
        yield name, error


@dataclass(slots=True, kw_only=True)
class Tables:
    """Turns models, tables and measurements into References, one at a time. A bad one gives its error in its place."""

    models_file: StrPath | None = None  # JSON Lines, in which a table's names are ids
    column: str | None = None
    likely_column: str | None = None
    shapes: InputShapes | None = None
    signature: str | None = None
    blanks: int = 0  # rows whose latency is null or empty
    files: set[str] = field(default_factory=set)  # every file that was read

    def references(self, sources: Iterable[Source]) -> Iterator[Reference | EdgemeterError]:
        for source in sources:
            try:
                for model, known in self._pairs(source):
                    if isinstance(model, EdgemeterError):
                        yield model
                    elif isinstance(known, Row):
                        yield self._of_row(model, known)
                    else:
                        yield self._reference(model, known, self.shapes)
            except EdgemeterError as error:
                yield error

    def _pairs(self, source: Source) -> Iterator[_Pair]:
        if isinstance(source, Measurement):
            yield source.model, source
        elif not isinstance(source, str | os.PathLike):
            yield source, None
        elif holds_many(source):
            yield from self._lines(source)
        elif is_model_file(source):
            yield source, None
        elif read_text(source).lstrip().startswith("{"):
            for each in Measurement.load(source):
                yield each.model if os.path.exists(each.model) else Path(source).parent / each.model, each
        else:
            yield from self._rows(source)

    def _lines(self, path: StrPath) -> Iterator[tuple[Entry | EdgemeterError, Measurement | None]]:
        column = None
        for entry in read_entries(path):
            if isinstance(entry, EdgemeterError):
                yield entry, None
                continue
            column = column or entry.column(self.column, self.likely_column)
            try:
                if (ms := entry.latency_ms(column)) is None:
                    self.blanks += 1
                else:
                    yield entry, _stated(entry.name, ms)
            except EdgemeterError as error:
                yield error, None

    def _rows(self, path: StrPath) -> Iterator[_Pair]:
        wanted: dict[str, list[Row]] = {}
        for row in read_table(path, self.column):
            if row.latency_ms is None:
                self.blanks += 1
            elif self.models_file is None and is_named(row.model):
                yield row.model, row
            elif self.models_file is None:
                model = Path(path).parent / row.model.replace("\\", "/")
                if not model.suffix and not model.exists():
                    yield (
                        EdgemeterError(model, "no such file", "If it is an id, name its JSON Lines with --models"),
                        None,
                    )
                else:
                    yield model, row._replace(model=str(model))
            else:
                wanted.setdefault(row.model, []).append(row)
        if self.models_file is None:
            return
        for entry in read_entries(self.models_file):
            if isinstance(entry, EdgemeterError):
                raise entry
            yield from ((entry, row) for row in wanted.pop(entry.name, ()))
            if not wanted:
                break
        for name in wanted:
            yield EdgemeterError(name, f"no model in {self.models_file} has this id", "Check the table"), None

    def _of_row(self, model: Model | Entry, row: Row) -> Reference | EdgemeterError:
        """A file that is quantized already is in the precision that its row gives."""
        found = self._reference(model, _stated(row.model, row.latency_ms), with_dims(self.shapes, row.dims))
        if isinstance(found, EdgemeterError):
            return found
        is_as_stored = row.precision in (None, "fp32") or is_quantized(found.graph)
        return found._replace(precision=None if is_as_stored else row.precision, energy_mj=row.energy_mj)

    def _reference(
        self, model: Model | Entry, known: Measurement | None, given_shapes: InputShapes | None
    ) -> Reference | EdgemeterError:
        try:
            if isinstance(model, Entry):
                return Reference(read_ir_named(model.name, model.ir(), given_shapes or {}), known)
            if known and not (known.latency_ms and known.latency_ms > 0):
                raise EdgemeterError(known.model, "its measurement has no latency", "Measure it again")
            if (
                known
                and known.sha256
                and isinstance(model, str | os.PathLike)
                and os.path.exists(model)
                and not was_measured(model, known)
            ):
                raise EdgemeterError(model, "the file has changed since it was measured", "Measure it again")
            shapes, signature = conditions_of(known) if known else (None, None)
            graph = load_graph(
                model, shapes or given_shapes, signature or (None if known and known.sha256 else self.signature)
            )
        except EdgemeterError as error:
            return error
        self.files.update(graph.files())
        return Reference(graph, known)


def _stated(name: str, ms: float | None) -> Measurement:
    return Measurement(model=name, setup=Setup(), latency_ms=ms, statistic=None)
