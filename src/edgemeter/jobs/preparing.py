"""Freezing and converting models, and exporting their weights."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgemeter.formats.catalog import CONVERTED_TO, FORMATS
from edgemeter.formats.hub import is_named
from edgemeter.formats.torch.modules import Built
from edgemeter.graph.model import Graph
from edgemeter.jobs.models import port_of
from edgemeter.prepare import checking, converting
from edgemeter.prepare.checking import tolerance_or
from edgemeter.prepare.converting import Choices
from edgemeter.prepare.outputs import open_for, preparation_of, write_result
from edgemeter.prepare.resources import naming_shortages
from edgemeter.prepare.sources import open_source, with_weights
from edgemeter.records.errors import UsageError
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
    if (ending := ending_of(output, *CONVERTED_TO, "json")) == "json":
        return _to_ir(model, output, _settled(model, asked), allowed)
    model, choices = built(model, asked, random_weights)
    source = open_for(model, choices.feeding, output)
    with naming_shortages(source.name):
        graph, check = converting.convert(source, FORMATS[ending], choices, allowed)
    return write_result(source, {output: Path(graph.files()[0]).read_bytes()}, ending, check, *ports_of(graph))


def _settled(model: Model, asked: Choices) -> Choices:
    """With the shape of each input in place of named dimensions."""
    shapes = input_shapes_at(model, asked.feeding.shapes, asked.signature)
    return replace(asked, feeding=replace(asked.feeding, shapes=shapes))


def built(model: Any, asked: Choices, random_weights: bool) -> tuple[Model, Choices]:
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
    inputs, outputs = map(tuple, ports_of(graph))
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


def ending_of(output: StrPath, *formats: str) -> str:
    if (ending := os.path.splitext(output)[1].lower().lstrip(".")) not in formats:
        raise UsageError(output, "the name gives no format", "End it in " + " or ".join(f".{each}" for each in formats))
    return ending


def ports_of(graph: Graph) -> list[list[Port]]:
    return [list(map(port_of, side)) for side in (graph.inputs, graph.outputs)]
