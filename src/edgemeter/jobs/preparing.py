"""Freezing, converting and quantizing models, and exporting their weights."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgemeter.formats.catalog import CONVERTED_TO, EXPORTED, FORMATS
from edgemeter.formats.format import Format
from edgemeter.formats.hub import is_named
from edgemeter.formats.torch.modules import Built
from edgemeter.graph.model import Graph
from edgemeter.jobs.models import port_of
from edgemeter.measuring.request import Request, measure_request
from edgemeter.predictor.catalogue import WEIGHS_OPS
from edgemeter.prepare import checking, converting
from edgemeter.prepare.checking import tolerance_or
from edgemeter.prepare.converting import Choices
from edgemeter.prepare.outputs import open_for, preparation_of, write_result
from edgemeter.prepare.quantization import quantizing
from edgemeter.prepare.quantization.agreement import TASKS
from edgemeter.prepare.quantization.calibration import METHODS
from edgemeter.prepare.resources import naming_shortages
from edgemeter.prepare.sources import Source, open_source, with_weights
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.results.inspection import Port
from edgemeter.records.results.preparation import Preparation
from edgemeter.runtimes.loading import Model, input_shapes_at, load_graph


def freeze(
    model: Model,
    output: StrPath,
    asked: Choices,
    tolerance: float | None,
    constants: Mapping[str, Any] | None,
    meta_graph: StrPath | None,
) -> Preparation:
    from edgemeter.prepare.tf.converting import frozen_tensorflow
    from edgemeter.prepare.tf.document import encode, kind_for
    from edgemeter.prepare.tf.verifying import check_graph, write_graph

    allowed = tolerance_or(tolerance, checking.EXACT)
    choices = _settled(model, asked)
    source = open_for(model, choices.feeding, output, meta_graph)
    with naming_shortages(source.name):
        frozen, reference = frozen_tensorflow(source, choices, constants)
    ends = frozen.ends()
    kind = kind_for(frozen, output)
    check = check_graph(reference, frozen, kind, ends, allowed, initialize=False)
    more = {meta_graph: encode(frozen, "MetaGraph", meta_graph)} if meta_graph else {}
    return write_graph(frozen, ends, kind, output, check, more)


def convert(
    model: Model, output: StrPath, asked: Choices, tolerance: float | None, random_weights: bool
) -> Preparation:
    allowed = tolerance_or(tolerance, checking.CONVERTED)
    if (ending := _ending(output, *CONVERTED_TO, "json")) == "json":
        return _to_ir(model, output, _settled(model, asked), allowed)
    model, choices = _built(model, asked, random_weights)
    source = open_for(model, choices.feeding, output)
    with naming_shortages(source.name):
        graph, check = converting.convert(source, FORMATS[ending], choices, allowed)
    return write_result(source, {output: Path(graph.files()[0]).read_bytes()}, ending, check, *_ports(graph))


def _settled(model: Model, asked: Choices) -> Choices:
    """With the shape of each input in place of named dimensions."""
    shapes = input_shapes_at(model, asked.feeding.shapes, asked.signature)
    return replace(asked, feeding=replace(asked.feeding, shapes=shapes))


def _built(model: Any, asked: Choices, random_weights: bool) -> tuple[Model, Choices]:
    """A named model gets weights. It knows how its images are scaled and how its text is split into tokens."""
    model, shapes = with_weights(model, asked.feeding.shapes, random_weights)
    feeding = replace(asked.feeding, shapes=shapes or {})
    if isinstance(model, Built):
        feeding = replace(feeding, pixels=feeding.pixels or model.pixels, tokenize=model.tokenize)
    return model, _settled(model, replace(asked, feeding=feeding))


def _to_ir(model: Model, output: StrPath, choices: Choices, tolerance: float) -> Preparation:
    from edgemeter.formats.nn_meter.exporting import save_ir
    from edgemeter.prepare.tf.converting import frozen_tensorflow

    source = None
    if choices.outputs or (isinstance(model, str | os.PathLike) and not (os.path.exists(model) or is_named(model))):
        source = open_for(model, choices.feeding, output)
        model = frozen_tensorflow(source, choices)[0].meta if choices.outputs else source.path
    graph = load_graph(model, choices.feeding.shapes, None if choices.outputs else choices.signature)
    warnings = save_ir(graph, output)
    check = checking.unchecked("IR holds no weights, so nothing can run it", tolerance, warnings)
    inputs, outputs = map(tuple, _ports(graph))
    name = source.name if source else graph.name
    notes = tuple(graph.notes)
    return Preparation(
        model=name,
        output=os.fspath(output),
        format="ir",
        check=check,
        inputs=inputs,
        outputs=outputs,
        bytes_after=os.path.getsize(output),
        notes=notes,
        warnings=tuple(warnings),
    )


def quantize(
    model: Model,
    output: StrPath,
    asked: Choices,
    options: quantizing.QuantizeOptions,
    random_weights: bool,
    request: Request,
    on_progress: Callable[[float], None] | None,
) -> Preparation:
    target = FORMATS[_ending(output, *EXPORTED)]
    _check_options(options, has_data=asked.feeding.data is not None)
    model, choices = _built(model, asked, random_weights)
    source = open_for(model, choices.feeding, output)
    with naming_shortages(source.name):
        before = _float_model(source, target, choices)
        found = quantizing.quantize(source, before, choices.feeding, options, lambda: _times(before))
    figures = _latencies(source, before, found.graph, request, on_progress) if found.original_loads else {}
    figures |= {"calibration": found.calibration, "layer_errors": found.layer_errors}
    figures["bytes_before"] = sum(map(os.path.getsize, before.files()))
    return write_result(source, {output: found.data}, target.name, found.check, *_ports(found.graph), **figures)


def _check_options(options: quantizing.QuantizeOptions, *, has_data: bool) -> None:
    choices: dict[str, tuple[Any, Sequence[Any]]] = {
        "--to": (options.kind, quantizing.KINDS),
        "--weight-bits": (options.weight_bits or 8, (7, 8)),
        "--calibration": (options.calibration or METHODS[0], METHODS),
        "--task": (options.task or TASKS[0], TASKS),
    }
    for flag, (given, known) in choices.items():
        if given not in known:
            raise UsageError(flag, f"{given!r} is not one of its choices", f"Use {', '.join(map(str, known))}")
    if options.calibration and options.kind != "int8":
        raise UsageError("--calibration", f"{options.kind} has no ranges to calibrate", "Use it with --to int8")
    if options.weight_bits and options.kind not in ("int8", "dynamic"):
        raise UsageError("--weight-bits", f"{options.kind} has its own", "Use it with --to int8 or --to dynamic")
    if options.min_agreement is not None and not 0 < options.min_agreement <= 1:
        raise UsageError("--min-agreement", f"{options.min_agreement} is not a fraction", "Write 98% as 0.98")
    if options.min_agreement and not has_data:
        raise UsageError("--min-agreement", "agreement on random inputs says nothing", "Give real samples with --data")


def _times(graph: Graph) -> dict[str, float]:
    """Of each op on a phone's core. Only their proportions matter, and those are much the same on any CPU."""
    from edgemeter.predicting.predictor import Predictor

    with suppress(EdgemeterError):
        return {kernel.name: kernel.latency_ms for kernel in Predictor.load(WEIGHS_OPS).predict(graph).kernels}
    return {}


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


def _latencies(
    source: Source, before: Graph, after: Graph, request: Request, on_progress: Callable[[float], None] | None
) -> dict[str, Any]:
    old, new = measure_request([before, after], request, on_progress=on_progress)
    if isinstance(old, EdgemeterError) or isinstance(new, EdgemeterError):
        source.warnings += [f"no latency: {each.cause}" for each in (old, new) if isinstance(each, EdgemeterError)]
        return {}
    if old.noisy or new.noisy:
        source.warnings.append("the latencies are too noisy to trust; stop other work, or raise --duration")
    if old.latency_ms and new.latency_ms and new.latency_ms > 1.05 * old.latency_ms:
        source.warnings.append(f"the result takes {new.latency_ms / old.latency_ms:.2f} times as long on this setup")
    return {"latency_before_ms": old.latency_ms, "latency_after_ms": new.latency_ms, "setup": new.setup}


def weights(
    model: Model, output: StrPath, asked: Choices, tolerance: float | None, target: str | None, to: str | None
) -> Preparation:
    from edgemeter.prepare.weights import exporting
    from edgemeter.prepare.weights.folder import check_folder, new_folder

    if target not in (None, "compute-library") or to not in (None, "qasymm8"):
        raise UsageError("weights", f"{to or target!r} is not a target", "Use --for compute-library, or --to qasymm8")
    choices = _settled(model, asked)
    source = open_source(model)
    check_folder(output, [*source.files, *choices.feeding.files()])
    with new_folder(output) as folder:
        if target or to:
            check, size = exporting.export_for_compute_library(source, choices, folder, tolerance, quantized=bool(to))
        else:
            check, size = exporting.export_stored(source, choices, folder)
        source.notes.insert(0, f"{len(folder.tensors):,} tensors, listed in manifest.json")
    return preparation_of(source, output, "npy", check, bytes_after=size)


def _ending(output: StrPath, *formats: str) -> str:
    if (ending := os.path.splitext(output)[1].lower().lstrip(".")) not in formats:
        raise UsageError(output, "the name gives no format", "End it in " + " or ".join(f".{each}" for each in formats))
    return ending


def _ports(graph: Graph) -> list[list[Port]]:
    return [list(map(port_of, side)) for side in (graph.inputs, graph.outputs)]
