"""Exporting a model's weights: as they are stored, or as Compute Library loads them."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import numpy as np

from edgemeter.prepare import checking
from edgemeter.prepare.checking import Reference, Sample, compare, tolerance_or
from edgemeter.prepare.converting import Choices
from edgemeter.prepare.parts import parts_of
from edgemeter.prepare.running import reference_of, slots_of
from edgemeter.prepare.samples import calibration_samples, gather
from edgemeter.prepare.sources import Source
from edgemeter.prepare.weights import compute_library
from edgemeter.prepare.weights.folder import Folder
from edgemeter.prepare.weights.forward import activations, to_qasymm8
from edgemeter.prepare.weights.layers import Layer, read_layers
from edgemeter.prepare.weights.opening import Opened
from edgemeter.prepare.weights.stored import Weight
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.preparation import Check


def _open(source: Source, choices: Choices, *, as_layers: bool) -> Opened:
    if not source.format.open_weights:
        is_empty = source.format.is_description
        cause = (
            "it describes a network, and holds no weights"
            if is_empty
            else f"{source.format.title} weights are not read"
        )
        raise EdgemeterError(source.name, cause, "Give the model that it came from")
    opened: Opened = resolve_name(source.format.open_weights)(source, choices, as_layers)
    return opened


def export_stored(source: Source, choices: Choices, folder: Folder) -> tuple[Check, int]:
    return _export_tensors(source, _open(source, choices, as_layers=False).weights, folder)


def _export_tensors(source: Source, weights: list[Weight], folder: Folder, **more: Any) -> tuple[Check, int]:
    """Nothing is computed from these files, so they are checked by reading them back."""
    if not weights:
        raise EdgemeterError(source.name, "it holds no constant tensors", "Export it with its weights inside")
    files = [folder.add(weight) for weight in weights]
    reference = Reference(source.name, files, [[]], [[weight.array for weight in weights]])
    check = compare(reference, lambda _: list(map(folder.load, files)), "numpy", 0, source.warnings)
    return check, folder.finish(model=source.name, **more)


def export_for_compute_library(
    source: Source, choices: Choices, folder: Folder, tolerance: float | None, *, quantized: bool
) -> tuple[Check, int]:
    opened = _open(source, choices, as_layers=True)
    source.warnings.append("these files were not run against Compute Library itself")
    if not quantized and any(weight.scales is not None and weight.array.dtype == np.int8 for weight in opened.weights):
        raise EdgemeterError(source.name, "Compute Library cannot load signed int8 weights", "Add --to qasymm8")
    try:
        graph = opened.graph()
        layers = read_layers(graph, {weight.key or weight.name: weight for weight in opened.weights})
    except EdgemeterError as error:
        if quantized:
            raise
        source.notes.append(f"the tensors keep their own names, since {error.cause}")
        scopes = {weight.name.partition("/")[0] + "/" for weight in opened.weights if weight.layout}
        scope = scopes.pop() if len(scopes) == 1 else ""  # the examples' names lack the model's own
        kept = [replace(weight, name=weight.name.removeprefix(scope)) for weight in opened.weights]
        return _export_tensors(source, list(map(compute_library.permuted, kept)), folder, target="compute-library")
    given = all("output" in layer.scales for layer in layers)
    quantized, first = quantized or given, graph.inputs[0].dims[3] not in (1, 3, 4)
    if quantized and not given:
        samples = calibration_samples(source, slots_of(graph), choices.feeding)
    else:
        samples = gather(source.name, slots_of(graph), choices.feeding, source.notes)
    reference = opened.reference or reference_of(graph, samples)
    if quantized:
        layers = to_qasymm8(layers, [sample[0].transpose(0, 2, 3, 1) if first else sample[0] for sample in samples])
    example = compute_library.example_for(layers)
    layers = compute_library.named(layers, example, quantized=quantized)
    files = [_write_layer(folder, layers, layer, example, quantized) for layer in layers]
    if quantized:
        folder.add_text(compute_library.HEADER, compute_library.header(layers))
    loaded = [replace(layer, arrays=_loaded(folder, layer, names)) for layer, names in zip(layers, files, strict=True)]

    def run(sample: Sample) -> Sample:
        *_, result = activations(loaded, sample[0].transpose(0, 2, 3, 1) if first else sample[0], quantized=quantized)
        dims = graph.outputs[0].dims
        return [
            (result.transpose(0, 3, 1, 2) if len(dims) == 4 and dims[1:] != result.shape[1:] else result).reshape(
                -1, *dims[1:]
            )
        ]

    allowed = tolerance_or(tolerance, checking.EIGHT_BITS if quantized else checking.CONVERTED)
    try:
        check = compare(reference, run, "numpy", allowed, source.warnings, parts_of(graph)[:1])
    except checking.FailedCheck as error:
        fix = "Nothing was written; calibrate on real samples with --data, or leave out --to to keep it in float"
        raise EdgemeterError(error.subject, error.cause, fix if quantized else error.fix) from error
    size = graph.inputs[0].dims[2:] if first else graph.inputs[0].dims[1:3]
    source.notes += (edits := compute_library.edits(layers, example, size, quantized=quantized))
    described = [_described(layer, names) for layer, names in zip(layers, files, strict=True)]
    return check, folder.finish(model=source.name, target="compute-library", edits=edits, layers=described)


def _write_layer(
    folder: Folder, layers: list[Layer], layer: Layer, example: compute_library.Example | None, quantized: bool
) -> dict[str, str]:
    files = {}
    for part, array in layer.arrays.items():
        name = compute_library.file_name(layer, part, example, quantized=quantized)
        layout = "C" if array.ndim == 1 else "1OHW" if layer.op == "depthwise_conv" else "OIHW"[: array.ndim]
        weight = Weight(name.removesuffix(".npy"), array, None, layout, layer.op)
        if quantized:
            scale, offset = layer.scales["weights"]
            scale, offset = (
                (scale, offset) if part == "weights" else (scale * layers[layer.inputs[0]].scales["output"][0], 0)
            )
            weight.scales, weight.zero_points = np.array([scale]), np.array([offset])
        files[part] = folder.add(weight, f"{example.folders[quantized]}/{name}" if example else name)
    return files


def _loaded(folder: Folder, layer: Layer, files: dict[str, str]) -> dict[str, Any]:
    arrays = {part: folder.load(file) for part, file in files.items()}
    return arrays | {"weights": arrays["weights"].reshape(len(arrays["weights"]), -1, *layer.kernel)} if arrays else {}


def _described(layer: Layer, files: dict[str, str]) -> dict[str, Any]:
    scale, offset = layer.scales.get("output", (None, None))
    found = {key: getattr(layer, key) for key in ("name", "op", "inputs", "kernel", "strides", "pads")}
    bounds = [float(each) if np.isfinite(each) else None for each in layer.bounds]
    return found | {"bounds": bounds, "files": files, "scale": scale, "zero_point": offset}
