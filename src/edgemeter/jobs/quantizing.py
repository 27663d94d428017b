"""Quantizing a model for a device, and the trade-off between its forms."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from edgemeter.formats.catalog import EXPORTED, FORMATS
from edgemeter.formats.format import Format
from edgemeter.graph.model import Graph
from edgemeter.jobs.preparing import built, ending_of, ports_of
from edgemeter.measuring.request import Request, measure_request
from edgemeter.predictor.catalogue import WEIGHS_OPS
from edgemeter.prepare import checking, converting
from edgemeter.prepare.converting import Choices
from edgemeter.prepare.outputs import open_for, write_result
from edgemeter.prepare.quantization import quantizing
from edgemeter.prepare.quantization.agreement import TASKS
from edgemeter.prepare.quantization.calibration import METHODS
from edgemeter.prepare.quantization.quantizing import Quantized, QuantizeOptions
from edgemeter.prepare.quantization.requirements import size_of
from edgemeter.prepare.quantization.search import Aim, Point
from edgemeter.prepare.quantization.steps import KINDS, check_steps
from edgemeter.prepare.resources import naming_shortages
from edgemeter.prepare.sources import Source
from edgemeter.records.durations import seconds
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath, write_atomic
from edgemeter.records.results.preparation import NoGain, Preparation, TradeOff
from edgemeter.records.runtimes import is_microcontroller, processor_of
from edgemeter.records.setup import Setup
from edgemeter.runtimes.loading import Model, load_graph

if TYPE_CHECKING:
    from edgemeter.predicting.predictor import Predictor

_ROUGH_S = 0.15  # for each model, where its time only steers the search
_SLOWER = 1.05


class Target(NamedTuple):
    """Where the times come from: a predictor, a device's best predictor, or else measuring."""

    request: Request
    predictor: "Predictor | StrPath | None" = None
    on: str | None = None


class Asked(NamedTuple):
    output: StrPath
    plot: StrPath | None
    choices: Choices
    options: QuantizeOptions
    random_weights: bool
    words: Sequence[str]  # of the command, that every form shares


def quantize(model: Model, asked: Asked, target: Target, on_progress: Callable[[float], None] | None) -> Preparation:
    written = FORMATS[ending_of(asked.output, *EXPORTED)]
    options = asked.options
    _check_options(options, has_data=asked.choices.feeding.data is not None)
    if asked.plot is not None:
        ending_of(asked.plot, "html")
    timer = _Predicted(target) if target.predictor is not None or target.on is not None else _Measured(target.request)
    model, choices = built(model, asked.choices, asked.random_weights)
    source = open_for(model, choices.feeding, asked.output, asked.plot)
    with naming_shortages(source.name):
        before = _float_model(source, written, choices)
        aim = timer.aim(before)
        found = quantizing.quantize(source, before, choices.feeding, options, aim, on_progress or (lambda share: None))
    trade_offs = _trade_offs(found, before, asked)
    page = {} if asked.plot is None else {asked.plot: _page(source.name, trade_offs, timer.setup)}
    if (chosen := found.chosen) is None:
        for path, data in page.items():
            write_atomic(path, data)
        fix = "Nothing was written; lower --min-agreement, aim at another device with --on, or run one of the commands"
        raise NoGain(source.name, found.refusal, fix, trade_offs)
    source.warnings += timer.warnings(chosen.graph)
    figures: dict[str, Any] = {"layer_errors": found.layer_errors}
    figures["calibration"] = found.calibration if chosen.choice.kind == "int8" else None
    if chosen.latency_ms and found.float_ms:
        figures |= {"latency_before_ms": found.float_ms, "latency_after_ms": chosen.latency_ms}
        figures |= {"setup": timer.setup, "predictor": timer.predictor}
        if chosen.latency_ms > _SLOWER * found.float_ms:
            ratio = chosen.latency_ms / found.float_ms
            source.warnings.append(f"the result takes {ratio:.2f} times as long on this setup")
    figures |= {"accuracy_before": found.float_accuracy, "accuracy_after": chosen.judged.accuracy}
    figures |= {"bytes_before": size_of(before), "trade_offs": trade_offs}
    files = {asked.output: Path(chosen.graph.files()[0]).read_bytes(), **page}
    return write_result(source, files, written.name, chosen.judged.check, *ports_of(chosen.graph), **figures)


def _check_options(options: QuantizeOptions, *, has_data: bool) -> None:
    choices: dict[str, tuple[Any, Sequence[Any]]] = {
        "--to": (options.kind, KINDS),
        "--weight-bits": (options.weight_bits or 8, (7, 8)),
        "--calibration": (options.calibration or METHODS[0], METHODS),
        "--task": (options.task or TASKS[0], TASKS),
    }
    for flag, (given, known) in choices.items():
        if given not in known:
            raise UsageError(flag, f"{given!r} is not one of its choices", f"Use {', '.join(map(str, known))}")
    check_steps(options.kind, options.steps)
    if options.calibration and options.kind != "int8":
        raise UsageError("--calibration", f"{options.kind} has no ranges to choose", "Use it with --to int8")
    if options.weight_bits and options.kind in ("fp16", "int4"):
        raise UsageError("--weight-bits", f"{options.kind} has its own", "Use it with --to int8 or --to dynamic")
    if options.min_agreement is not None and not 0 < options.min_agreement <= 1:
        raise UsageError("--min-agreement", f"{options.min_agreement} is not a fraction", "Write 98% as 0.98")
    if options.min_agreement and not has_data:
        raise UsageError("--min-agreement", "agreement on random inputs says nothing", "Give real samples with --data")
    if options.labels is not None and not has_data:
        raise UsageError("--labels", "there are no samples for them", "Give those with --data")
    if options.labels is not None and options.task not in (None, "classifier"):
        raise UsageError("--labels", "they are a classifier's", "Leave out --task or --labels")


def _float_model(source: Source, target: Format, choices: Choices) -> Graph:
    own = source.format
    if own.convert:
        graph, check = converting.convert(source, target, choices, checking.CONVERTED)
        source.notes.append(converting.note(source, target, check))
        return graph
    if own is not target:
        origin = f"{FORMATS[own.packs].title} file" if own.packs else "model"
        fix = f"End the output in .{own.name}" if own.quantizer else f"Give the {origin} that it came from"
        raise EdgemeterError(source.name, f"{own.title} can't be quantized to .{target.name}", fix)
    graph = replace(load_graph(source.path, choices.feeding.shapes, choices.signature), name=source.name)
    source.files += graph.files()[1:] if source.path in source.files else []
    return graph


class _Measured:
    predictor: str | None = None

    def __init__(self, request: Request) -> None:
        self.request = request
        self.setup: Setup | None = None
        self._warnings: list[str] = []

    def aim(self, before: Graph) -> Aim:
        return Aim(self._latencies, self._times, _takes_only_static(Setup(delegate=self.request.delegate)))

    def _latencies(self, graphs: Sequence[Graph], rough: bool) -> list[float | None]:
        duration = min(seconds(self.request.duration, "--duration"), _ROUGH_S) if rough else self.request.duration
        results = measure_request(list(graphs), replace(self.request, duration=duration))
        measured = [each for each in results if not isinstance(each, EdgemeterError)]
        self._warnings = [f"no latency: {each.cause}" for each in results if isinstance(each, EdgemeterError)]
        if any(each.noisy for each in measured):
            self._warnings.append("the latencies are too noisy to trust; stop other work, or raise --duration")
        self.setup = measured[-1].setup if measured else None
        return [None if isinstance(each, EdgemeterError) else each.latency_ms for each in results]

    def _times(self, graph: Graph) -> dict[str, float]:
        """On a phone's core. Only their proportions matter, and those are much the same on any CPU."""
        from edgemeter.predicting.predictor import Predictor

        with suppress(EdgemeterError):
            return _op_times(Predictor.load(WEIGHS_OPS), graph)
        return {}

    def warnings(self, chosen: Graph) -> Sequence[str]:
        return self._warnings


class _Predicted:
    def __init__(self, target: Target) -> None:
        from edgemeter.jobs.by_device import check_alone, one_device
        from edgemeter.jobs.predicting import as_predictor

        self.on = target.on
        if target.on is not None:
            check_alone(predictor=target.predictor)
            one_device(target.on)
        if target.request.device != "local":
            raise UsageError("--device", "the times are predicted, so nothing runs there", "Leave out one or the other")
        self._given = None if target.predictor is None else as_predictor(target.predictor)

    def aim(self, before: Graph) -> Aim:
        from edgemeter.jobs.by_device import best_predictor
        from edgemeter.predicting.options import options_from

        chosen = self._chosen = self._given or best_predictor(
            before, self.on or "", None, options_from(precision="int8")
        )
        self.setup: Setup | None = chosen.setup
        self.predictor = chosen.name
        return Aim(self._latencies, lambda graph: _op_times(chosen, graph), _takes_only_static(chosen.setup))

    def _latencies(self, graphs: Sequence[Graph], rough: bool) -> list[float | None]:
        """None where an op is unsupported, since the time is then only a lower bound."""
        return [None if each.lower_bound else each.latency_ms for each in map(self._chosen.predict, graphs)]

    def warnings(self, chosen: Graph) -> Sequence[str]:
        return self._chosen.predict(chosen).warnings


def _op_times(predictor: "Predictor", graph: Graph) -> dict[str, float]:
    return {kernel.name: kernel.latency_ms for kernel in predictor.predict(graph).kernels}


def _takes_only_static(setup: Setup) -> bool:
    return processor_of(setup) == "npu" or is_microcontroller(setup)


def _trade_offs(found: Quantized, before: Graph, asked: Asked) -> tuple[TradeOff, ...]:
    """The float model, and then each form that was tried, the fastest first."""

    def of(point: Point) -> TradeOff:
        check = point.judged.check
        usual = checking.HALF_PRECISION if point.choice.kind == "fp16" else checking.EIGHT_BITS
        limit = ["--tolerance", f"{asked.options.tolerance:g}"] * ((check.scaled_difference or 0) > usual)
        ranges = ["--calibration", found.calibration] * (point.choice.kind == "int8")
        return TradeOff(
            change=str(point.choice),
            agreement=check.agreement,
            agreement_low=check.agreement_low,
            agreement_high=check.agreement_high,
            accuracy=point.judged.accuracy,
            bytes=size_of(point.graph),
            latency_ms=point.latency_ms,
            chosen=found.chosen is not None and found.chosen.graph is point.graph,
            command=shlex.join([*asked.words, *point.choice.options(), *ranges, *limit, "-o", str(asked.output)]),
        )

    original = TradeOff(
        change="float", agreement=1.0, accuracy=found.float_accuracy, bytes=size_of(before), latency_ms=found.float_ms
    )
    return original, *sorted(map(of, found.points), key=lambda each: each.latency_ms or 0)


def _page(model: str, trade_offs: Sequence[TradeOff], setup: Setup | None) -> bytes:
    from edgemeter.reports.page import to_html, trade_off_article

    return to_html([trade_off_article(model, trade_offs, setup)])
