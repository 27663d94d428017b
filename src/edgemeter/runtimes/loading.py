"""A model file to a Graph with every shape known that can be."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Protocol

from edgemeter.formats.catalog import FORMATS
from edgemeter.formats.input_shapes import (
    InputShapes,
    Known,
    Shapes,
    SharedShapes,
    arrays_of,
    dims_of,
    with_arrays,
    with_dims,
)
from edgemeter.formats.reading import leave_unsettled, read_model, read_object, rebind
from edgemeter.graph.dependence import sizing_of
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, RunError, some
from edgemeter.records.files import StrPath
from edgemeter.records.pipeline import Step
from edgemeter.runtimes.inputs import as_files, fitted_inputs, read_inputs


class Framework(Protocol):
    """A framework's own model: a PyTorch module or exported program, a Keras model, an ONNX or GraphDef message."""


Model = StrPath | bytes | Graph | Mapping[str, Any] | Framework  # a Mapping is nn-Meter's IR


def load_graph(model: Model, input_shapes: InputShapes | None = None, signature: str | None = None) -> Graph:
    """Where the file and its format's inference leave shapes open, one untimed run settles them."""
    if isinstance(model, Graph):
        arrays = {name: x for name, x in arrays_of(input_shapes).items() if arrays_of(model.given).get(name) is not x}
        if dims_of(input_shapes).items() <= dims_of(model.given).items() and not (arrays and model.path):
            return model
        # What is not given stays as it was.
        input_shapes = with_arrays(with_dims(model.given, dims_of(input_shapes)), arrays)
        graph = _settled(rebind(model, input_shapes), input_shapes)
    elif isinstance(model, str | os.PathLike):
        graph = _settled(read_model(model, input_shapes, signature), input_shapes)
    else:
        graph = read_object(model, input_shapes or {}, signature)
    graph.given = input_shapes
    return graph


def shapes_of_step(step: Step, shared: InputShapes | None) -> InputShapes:
    """Its own, with those of the whole pipeline that it has inputs or dimensions for."""
    own = {**(shared or {}), **(step.input_shapes or {})}
    kind = SharedShapes if shared else Shapes
    found = kind(own, dims_of(shared), {**arrays_of(shared), **read_inputs(step.inputs)})
    return with_dims(found, step.dims) or {}


def input_shapes_at(model: Model, shapes: InputShapes | None, signature: str | None) -> InputShapes:
    """With named dimensions turned into the inputs' shapes, which is what converters take."""
    if not dims_of(shapes):
        return shapes or {}
    return {tensor.name: tensor.dims for tensor in load_graph(model, shapes, signature).inputs}


def _settled(graph: Graph, input_shapes: InputShapes | None) -> Graph:
    arrays = _own_arrays(graph, input_shapes)
    if graph.settled:
        return graph
    try:
        known = _ask_runtime(graph, arrays)
    except EdgemeterError as error:
        if FORMATS[graph.format].stores_shapes and input_shapes:  # the stored shapes are for another size
            raise RunError(graph.name, error.cause, "Check --input-shape") from error
        leave_unsettled(graph, error.cause)
        return graph
    settled = rebind(graph, input_shapes, known)
    sizing = sizing_of(graph)
    generated = tuple(name for name in sizing.inputs if name not in arrays)
    if sizing.decides_work:
        settled.sized_by = generated
    elif generated:
        settled.notes.append(f"how many results it keeps depends on the values of {some(list(generated))}")
    return settled


def _own_arrays(graph: Graph, input_shapes: InputShapes | None) -> dict[str, Any]:
    """By the names of its inputs, each of which they fit."""
    if not (arrays := arrays_of(input_shapes)):
        return {}
    names = {tensor.name for tensor in graph.inputs}
    is_shared = isinstance(input_shapes, SharedShapes)
    return fitted_inputs(graph, {name: x for name, x in arrays.items() if name in names or not (is_shared and name)})


def _ask_runtime(graph: Graph, arrays: Mapping[str, Any]) -> Known:
    if sys.platform == "emscripten":
        raise EdgemeterError(graph.name, "no runtime runs in a browser", "Give it to `edgemeter predict`")
    from edgemeter.runtimes.catalog import runtime_for
    from edgemeter.runtimes.session import Session
    from edgemeter.runtimes.target import Target

    results = [tensor for node in graph.nodes for tensor in node.outputs]
    names = [t.name if t.slot is None else str(t.slot) for t in results if t.slot is not None or t.shape is None]
    # Without a delegate, which would keep the shapes inside its partitions to itself.
    with (
        Session(Target(runtime_for(graph.name, graph.format), "none", timeout_s=60)) as session,
        as_files(arrays) as files,
    ):
        session.load(0, graph, files=files)
        found = session.call(graph.name, "shapes", key=0, names=names)
    return {name: (tuple(shape), dtype) for name, (shape, dtype) in found.items()}
