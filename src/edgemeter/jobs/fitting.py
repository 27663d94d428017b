"""Making a predictor from latencies of whole models: anew, or from another predictor."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import msgspec

from edgemeter.formats.catalog import is_for_language
from edgemeter.graph.model import Graph
from edgemeter.graph.workload import WHOLE, Step
from edgemeter.jobs.predicting import as_predictor
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.lowering.kernel_graph import Rules
from edgemeter.measuring.references import Reference, Source, Tables
from edgemeter.measuring.request import Request, measure_request, request_like
from edgemeter.predicting.predictor import Predictor, stored_of
from edgemeter.predictor.catalogue import catalogue_paths, locate
from edgemeter.predictor.file import (
    SUFFIX,
    PredictorFile,
    check_predictor_output,
    read_predictor,
    write_predictor,
)
from edgemeter.predictor.lowering import lower_for
from edgemeter.records.errors import EdgemeterError, UsageError, some
from edgemeter.records.files import StrPath
from edgemeter.records.results.measurement import Measurement, tokens_of, warnings_about
from edgemeter.records.setup import Setup
from edgemeter.runtimes.replies import steps
from edgemeter.training.fit.calibration import MAX_MEASUREMENTS, calibrate_from_kin, calibrate_stored
from edgemeter.training.fit.dataset import Kernels
from edgemeter.training.fit.holdout import Timed
from edgemeter.training.fit.table_fit import MIN_NETWORKS, fit_table, rules_for

OnError = Callable[[EdgemeterError], None]


def fit(
    sources: Sequence[Source],
    tables: Tables,
    output: StrPath | None,
    setup: Setup | None,
    on_error: OnError | None,
    on_progress: Callable[[int], None] | None,
) -> Predictor:
    rules = rules_for(setup)
    rows = _Rows(sources, tables, output, on_error, frozenset(rules), ANY_FORMAT)
    for reference in tables.references(sources):
        if isinstance(reference, Reference) and reference.known is None:
            raise UsageError(reference.graph.name, "this is a model, with no latency", "Give a table, or use `build`")
        rows.add(reference)
        if on_progress:
            on_progress(len(rows.found))
    timed, yardstick_ms = rows.timed()
    if (count := len({network.kernels.sizes.tobytes() for network in timed})) < MIN_NETWORKS:
        cause = f"{count} distinct networks are too few to fit from nothing"
        raise EdgemeterError(
            rows.subject,
            cause,
            f"Give at least {MIN_NETWORKS}, or use `edgemeter calibrate --predictor PREDICTOR TABLE -o FILE`",
        )
    return rows.finish(fit_table(timed, rows.setup(setup), rules), yardstick_ms)


def calibrate(
    predictor: Predictor | StrPath | None,
    sources: Sequence[Source],
    tables: Tables,
    output: StrPath | None,
    setup: Setup | None,
    on_error: OnError | None,
    request: Request,
    threads: int | None,
    on_progress: Callable[[float], None] | None,
) -> Predictor:
    source = None if predictor is None else as_predictor(predictor)
    rules = stored_of(source).rules if source else rules_for(setup)
    model_format = stored_of(source).model_format if source else ANY_FORMAT
    if isinstance(predictor, str | os.PathLike):
        tables.files.add(str(locate(predictor)))
    rows = _Rows(sources, tables, output, on_error, frozenset(rules), model_format)
    pending: list[Graph] = []
    for reference in tables.references(sources):
        if isinstance(reference, Reference) and reference.known is None:
            pending.append(reference.graph)
        else:
            rows.add(reference)
        if len(pending) + len(rows.found) > MAX_MEASUREMENTS:
            cause = f"more than {MAX_MEASUREMENTS} measurements"
            raise EdgemeterError(rows.subject, cause, "Use `edgemeter fit TABLE -o FILE` for that many, or give fewer")
    rows.check_output()
    request = request_like(source.setup if source else Setup(), request, threads)
    for graph, result in zip(pending, measure_request(pending, request, on_progress=on_progress), strict=True):
        rows.add(result if isinstance(result, EdgemeterError) else Reference(graph, result))
    timed, yardstick_ms = rows.timed()
    if source:
        stored = calibrate_stored(source.name, stored_of(source), timed, rows.setup(setup))
    else:
        is_language = any(tokens_of(known) for _, known in rows.found)
        every = ((path.stem, read_predictor(path)) for path in catalogue_paths())
        catalogue = {name: each for name, each in every if is_for_language(each.model_format) == is_language}
        catalogue = {name: each for name, each in catalogue.items() if is_language or each.rules == rules}
        stored = calibrate_from_kin(catalogue, timed, rows.setup(setup))
    return rows.finish(stored, yardstick_ms)


def _phases(graph: Graph, known: Measurement) -> list[tuple[list[Step], Measurement]]:
    """What ran, with its latency. A language model's prompt and its new tokens are two, where both are known."""
    if not (tokens := tokens_of(known)):
        if graph.decoder:
            cause = "a language model's latency means nothing without its tokens"
            raise EdgemeterError(graph.name, cause, "Give what `measure -o` or `import -o` wrote")
        return [([Step(WHOLE, graph)], known)]
    every = steps(graph, tokens)
    first_ms = known.first_token_ms
    if not (first_ms and known.decode_tokens_per_s):
        return [(every, known)]
    times = {"prefill": first_ms, "decode": 1000 * tokens.new / known.decode_tokens_per_s}
    return [
        ([step for step in every if step.name == phase], msgspec.structs.replace(known, latency_ms=ms))
        for phase, ms in times.items()
    ]


class _Rows:
    """Collects the models' kernels with their latencies, and writes the predictor that comes of them."""

    def __init__(
        self,
        sources: Sequence[Source],
        tables: Tables,
        output: StrPath | None,
        on_error: OnError | None,
        rules: Rules,
        model_format: str,
    ) -> None:
        self.started = time.monotonic()
        self.tables = tables
        self.output = output
        self.on_error = on_error
        self.rules = rules
        self.model_format = model_format
        paths = [os.fspath(each) for each in (*sources, tables.models_file) if isinstance(each, str | os.PathLike)]
        tables.files.update(paths)
        self.subject = paths[0] if paths else "the measurements"
        self.found: list[tuple[Kernels, Measurement]] = []
        self.energies: list[float | None] = []  # one for each that was found
        self.errors: list[EdgemeterError] = []
        self.check_output()

    def check_output(self) -> None:
        if self.output is not None:
            check_predictor_output(self.output, self.tables.files)

    def add(self, reference: Reference | EdgemeterError) -> None:
        try:
            if isinstance(reference, EdgemeterError):
                raise reference
            if reference.known:
                phases = _phases(reference.graph, reference.known)
                self.found += [(self._kernels(runs, reference.precision), known) for runs, known in phases]
                self.energies += [reference.energy_mj] * len(phases)
        except EdgemeterError as error:
            if self.on_error is None:
                raise
            self.errors.append(error)

    def _kernels(self, runs: Sequence[Step], precision: str | None) -> Kernels:
        rows = []
        for _, graph, times, _ in runs:
            lowered = lower_for(graph, self.rules, self.model_format, precision=precision)
            if unpriced := list({node.source_op: None for node, _ in lowered.unpriced}):
                cause = f"the time of {some(unpriced)} is unknown, and would be counted as that of its other ops"
                raise EdgemeterError(graph.name, cause, "Leave this model out")
            rows += [kernel.row(times) for kernel in lowered.kernels]
        return Kernels.of(rows)

    def timed(self) -> tuple[list[Timed], float | None]:
        """With the drift between the measurements removed, and the yardstick's time that they then stand at."""
        if not self.found:
            raise self.errors[0] if self.errors else EdgemeterError(self.subject, "no row has a latency", "Add some")
        while self.errors and self.on_error:
            self.on_error(self.errors.pop(0))
        readings = [known.yardstick_ms or 0.0 for _, known in self.found]
        level = median(readings) if all(readings) else None
        return [
            Timed(known.model, kernels, (known.latency_ms or 0.0) * (level / reading if level else 1), mj)
            for (kernels, known), reading, mj in zip(self.found, readings, self.energies, strict=True)
        ], level

    def setup(self, stated: Setup | None) -> Setup:
        """What the measurements agree on, and what the caller states."""
        merged = Setup()
        for each in dict.fromkeys(known.setup for _, known in self.found):
            if differences := merged.differences(each):
                cause = f"the measurements come from different setups ({'; '.join(differences)})"
                raise EdgemeterError(self.subject, cause, "Give those of one setup")
            merged = merged.updated(each)
        return merged.updated(stated or Setup())

    def finish(self, stored: PredictorFile, yardstick_ms: float | None) -> Predictor:
        warnings = warnings_about(known for _, known in self.found)
        if blanks := self.tables.blanks:
            warnings.append(f"{blanks:,} row{'s' if blanks > 1 else ''} had no latency")
        found = stored.validation and msgspec.structs.replace(stored.validation, warnings=tuple(warnings))
        seconds = round(time.monotonic() - self.started, 2)
        stored = msgspec.structs.replace(stored, yardstick_ms=yardstick_ms, seconds=seconds, validation=found)
        if self.output is None:
            return Predictor("calibrated" if stored.calibration else "fitted", stored)
        self.check_output()
        write_predictor(self.output, stored)
        return Predictor(Path(self.output).name.removesuffix(SUFFIX), stored)
