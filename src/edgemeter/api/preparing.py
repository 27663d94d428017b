"""Freezing, converting and quantizing models, and exporting their weights."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgemeter.api.models import port_of
from edgemeter.devices.device import DEFAULT_TIMEOUT_S
from edgemeter.formats.hub import is_named
from edgemeter.formats.input_shapes import InputShapes, with_dims
from edgemeter.formats.torch.modules import Built
from edgemeter.graph.model import Graph
from edgemeter.measuring.request import Request, measure_request
from edgemeter.predictor.catalogue import WEIGHS_OPS
from edgemeter.prepare import checking, converting
from edgemeter.prepare.checking import tolerance_or
from edgemeter.prepare.converting import CONVERTIBLE, Choices
from edgemeter.prepare.outputs import open_for, preparation_of, write_result
from edgemeter.prepare.quantization import quantizing
from edgemeter.prepare.quantization.agreement import TASKS
from edgemeter.prepare.quantization.calibration import METHODS
from edgemeter.prepare.resources import naming_shortages
from edgemeter.prepare.samples import Data, Feeding
from edgemeter.prepare.sources import Source, open_source, with_weights
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.results.inspection import Port
from edgemeter.records.results.preparation import Preparation
from edgemeter.runtimes.inputs import Inputs, named_inputs
from edgemeter.runtimes.loading import Model, input_shapes_at, load_graph

_LATENCY_DURATION_S = 1.0


def freeze(
    model: Model,
    output: StrPath,
    *,
    checkpoint: StrPath | None = None,
    outputs: Sequence[str] = (),
    constants: Mapping[str, Any] | None = None,
    meta_graph: StrPath | None = None,
    signature: str | None = None,
    input_shapes: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
    data: Data | None = None,
    pixels: str | None = None,
    tolerance: float | None = None,
) -> Preparation:
    """Write a TensorFlow model as one graph that needs no checkpoint, vocabulary file or initializer."""
    from edgemeter.prepare.tf.document import encode, kind_for
    from edgemeter.prepare.tf.verifying import check_graph, write_graph

    input_shapes = input_shapes_at(model, with_dims(input_shapes, dims), signature)
    allowed, choices = (
        tolerance_or(tolerance, checking.EXACT),
        Choices(Feeding(data, named_inputs(inputs), input_shapes, pixels), signature, checkpoint, outputs),
    )
    source = open_for(model, choices.feeding, output, meta_graph)
    with naming_shortages(source.name):
        frozen, reference = converting.frozen_tensorflow(source, choices, constants)
    ends, kind = frozen.ends(), kind_for(frozen, output)
    check = check_graph(reference, frozen, kind, ends, allowed, initialize=False)
    more = {meta_graph: encode(frozen, "MetaGraph", meta_graph)} if meta_graph else {}
    return write_graph(frozen, ends, kind, output, check, more)


def convert(
    model: Model,
    output: StrPath,
    *,
    checkpoint: StrPath | None = None,
    outputs: Sequence[str] = (),
    signature: str | None = None,
    input_shapes: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
    data: Data | None = None,
    pixels: str | None = None,
    tolerance: float | None = None,
    random_weights: bool = False,
) -> Preparation:
    """Write a model in the format that `output` ends in: .tflite, .onnx, or .json for nn-Meter's IR.

    A named model gets its pretrained weights, unless `random_weights` is set.
    """
    allowed, target = tolerance_or(tolerance, checking.CONVERTED), _format_of(output, "tflite", "onnx", "json")
    input_shapes = with_dims(input_shapes, dims)
    if target != "json":
        model, input_shapes = with_weights(model, input_shapes, random_weights)
    feeding = _feeding(model, data, inputs, input_shapes_at(model, input_shapes, signature), pixels)
    choices = Choices(feeding, signature, checkpoint, outputs)
    if target == "json":
        return _to_ir(model, output, choices, allowed)
    source = open_for(model, choices.feeding, output)
    with naming_shortages(source.name):
        graph, check = converting.convert(source, target, choices, allowed)
    return write_result(source, {output: Path(graph.files()[0]).read_bytes()}, target, check, *_ports(graph))


def _feeding(model: Any, data: Data | None, inputs: Inputs | None, shapes: InputShapes, pixels: str | None) -> Feeding:
    """A named model knows how its images are scaled and how its text is split into tokens."""
    own_pixels, tokenize = (model.pixels, model.tokenize) if isinstance(model, Built) else (None, None)
    return Feeding(data, named_inputs(inputs), shapes, pixels or own_pixels, tokenize)


def _to_ir(model: Model, output: StrPath, choices: Choices, tolerance: float) -> Preparation:
    from edgemeter.api.exporting import save_ir

    source = None
    if choices.outputs or (isinstance(model, str | os.PathLike) and not (os.path.exists(model) or is_named(model))):
        source = open_for(model, choices.feeding, output)
        model = converting.frozen_tensorflow(source, choices)[0].meta if choices.outputs else source.path
    graph = load_graph(model, choices.feeding.shapes, None if choices.outputs else choices.signature)
    warnings = save_ir(graph, output)
    check = checking.unchecked("IR holds no weights, so nothing can run it", tolerance, warnings)
    inputs, outputs = map(tuple, _ports(graph))
    name, notes = source.name if source else graph.name, tuple(graph.notes)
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
    *,
    to: str = "int8",
    data: Data | None = None,
    pixels: str | None = None,
    skip: Sequence[str] = (),
    checkpoint: StrPath | None = None,
    outputs: Sequence[str] = (),
    signature: str | None = None,
    input_shapes: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
    tolerance: float | None = None,
    device: str = "local",
    runtime: str | None = None,
    delegate: str | None = None,
    threads: int = 1,
    cpus: str | Iterable[int] | None = None,
    binary: StrPath | None = None,
    frequency: str | int | None = None,
    duration: str | float = _LATENCY_DURATION_S,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    on_progress: Callable[[float], None] | None = None,
    min_agreement: float | None = None,
    task: str | None = None,
    weight_bits: int | None = None,
    calibration: str | None = None,
    random_weights: bool = False,
) -> Preparation:
    """Quantize to "int8", "fp16", "dynamic" or "int4", then time the model before and after on `device`.

    With `min_agreement`, the layers that cause the most error stay in float, until the result agrees with the
    float model on that share of the held-out samples of `data`.
    """
    usual = checking.HALF_PRECISION if to == "fp16" else checking.NOT_LOST if min_agreement else checking.EIGHT_BITS
    allowed = tolerance_or(tolerance, usual)
    patterns, target = [skip] if isinstance(skip, str) else list(skip or ()), _format_of(output, "tflite", "onnx")
    wishes = quantizing.Wishes(to, allowed, patterns, weight_bits, calibration, min_agreement, task)
    _check_wishes(wishes, has_data=data is not None)
    model, input_shapes = with_weights(model, with_dims(input_shapes, dims), random_weights)
    feeding = _feeding(model, data, inputs, input_shapes_at(model, input_shapes, signature), pixels)
    source = open_for(model, feeding, output)
    with naming_shortages(source.name):
        before = _float_model(source, target, Choices(feeding, signature, checkpoint, outputs))
        written, after, check, loads, used, errors = quantizing.quantize(
            source, before, feeding, wishes, lambda: _times(before)
        )
    request = Request(device=device, runtime=runtime, delegate=delegate, threads=threads, cpus=cpus, binary=binary)
    request = replace(request, frequency=frequency, duration=duration, timeout=timeout)
    latencies = _latencies(source, before, after, request, on_progress) if loads else {}
    size = sum(map(os.path.getsize, before.files()))
    return write_result(
        source,
        {output: written},
        target,
        check,
        *_ports(after),
        bytes_before=size,
        calibration=used,
        layer_errors=errors,
        **latencies,
    )


def _check_wishes(wishes: quantizing.Wishes, *, has_data: bool) -> None:
    choices: dict[str, tuple[Any, Sequence[Any]]] = {
        "--to": (wishes.kind, quantizing.KINDS),
        "--weight-bits": (wishes.weight_bits or 8, (7, 8)),
        "--calibration": (wishes.calibration or METHODS[0], METHODS),
        "--task": (wishes.task or TASKS[0], TASKS),
    }
    for flag, (given, known) in choices.items():
        if given not in known:
            raise UsageError(flag, f"{given!r} is not one of its choices", f"Use {', '.join(map(str, known))}")
    if wishes.calibration and wishes.kind != "int8":
        raise UsageError("--calibration", f"{wishes.kind} has no ranges to calibrate", "Use it with --to int8")
    if wishes.weight_bits and wishes.kind not in ("int8", "dynamic"):
        raise UsageError("--weight-bits", f"{wishes.kind} has its own", "Use it with --to int8 or --to dynamic")
    if wishes.min_agreement is not None and not 0 < wishes.min_agreement <= 1:
        raise UsageError("--min-agreement", f"{wishes.min_agreement} is not a fraction", "Write 98% as 0.98")
    if wishes.min_agreement and not has_data:
        raise UsageError("--min-agreement", "agreement on random inputs says nothing", "Give real samples with --data")


def _times(graph: Graph) -> dict[str, float]:
    """Of each op on a phone's core. Only their proportions matter, and those are much the same on any CPU."""
    from edgemeter.predicting.predictor import Predictor

    with suppress(EdgemeterError):
        return {kernel.name: kernel.latency_ms for kernel in Predictor.load(WEIGHS_OPS).predict(graph).kernels}
    return {}


def _float_model(source: Source, target: str, choices: Choices) -> Graph:
    if source.kind in CONVERTIBLE:
        graph, check = converting.convert(source, target, choices, checking.CONVERTED, static=target == "tflite")
        source.notes.append(converting.note(source, target, check))
        return graph
    if source.kind.lower() != target:
        fix = "Give the ONNX file that it came from" if source.kind == "ORT" else "Give the model that it came from"
        if source.kind in ("TFLite", "ONNX"):
            fix = f"End the output in .{source.kind.lower()}"
        raise EdgemeterError(source.name, f"{source.kind} can't be quantized to .{target}", fix)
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
    model: Model,
    output: StrPath,
    *,
    target: str | None = None,
    to: str | None = None,
    data: Data | None = None,
    pixels: str | None = None,
    checkpoint: StrPath | None = None,
    outputs: Sequence[str] = (),
    signature: str | None = None,
    input_shapes: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
    tolerance: float | None = None,
) -> Preparation:
    """Write a folder of .npy files with a manifest. `target` may be "compute-library", and `to` "qasymm8"."""
    from edgemeter.prepare.weights import exporting
    from edgemeter.prepare.weights.folder import check_folder, new_folder

    input_shapes = input_shapes_at(model, with_dims(input_shapes, dims), signature)
    if target not in (None, "compute-library") or to not in (None, "qasymm8"):
        raise UsageError("weights", f"{to or target!r} is not a target", "Use --for compute-library, or --to qasymm8")
    choices = Choices(Feeding(data, named_inputs(inputs), input_shapes, pixels), signature, checkpoint, outputs)
    source = open_source(model)
    check_folder(output, [*source.files, *choices.feeding.files()])
    with new_folder(output) as folder:
        if target or to:
            check, size = exporting.export_for_compute_library(source, choices, folder, tolerance, quantized=bool(to))
        else:
            check, size = exporting.export_stored(source, choices, folder)
        source.notes.insert(0, f"{len(folder.tensors):,} tensors, listed in manifest.json")
    return preparation_of(source, output, "npy", check, bytes_after=size)


def _format_of(output: StrPath, *formats: str) -> str:
    if (ending := os.path.splitext(output)[1].lower().lstrip(".")) not in formats:
        raise UsageError(output, "the name gives no format", "End it in " + " or ".join(f".{each}" for each in formats))
    return ending


def _ports(graph: Graph) -> list[list[Port]]:
    return [list(map(port_of, side)) for side in (graph.inputs, graph.outputs)]
