"""A Keras model to a Graph, through the TensorFlow graph of one call in inference mode."""

import os
import shutil
import tempfile
import zipfile
from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.input_shapes import Declared, InputShapes, resolve_inputs
from edgemeter.formats.tf_ends import Ends
from edgemeter.formats.tf_reader import read_graph_def
from edgemeter.graph.model import Graph, Tensor
from edgemeter.records.errors import EdgemeterError, brief

_SAFE_FROM = (3, 12)  # earlier releases run code from a file in spite of safe mode
_EXPORT = "Pass the model in Python, or give the SavedModel that `model.export` writes"


def load_keras(path: str) -> Any:
    need("tensorflow", path)
    keras = need("keras", path)
    if tuple(map(int, keras.__version__.split(".")[:2])) < _SAFE_FROM:
        raise EdgemeterError(path, f"Keras {keras.__version__} can run code from a file", "Run `pip install -U keras`")
    suffix = ".keras" if zipfile.is_zipfile(path) else ".h5"
    with quietly(), tempfile.TemporaryDirectory() as folder:
        source = os.path.abspath(path)
        if not path.endswith(suffix):  # Keras goes by the name
            source = shutil.copyfile(path, os.path.join(folder, f"model{suffix}"))
        try:
            model = keras.saving.load_model(source, compile=False, safe_mode=True)
        except Exception as error:  # a layer's own code can raise anything
            unsafe = "arbitrary code" in str(error)
            cause = (
                "it holds Python code, which is never run" if unsafe else f"Keras cannot load it ({brief(error, 160)})"
            )
            raise EdgemeterError(path, cause, _EXPORT) from error
    return model


def read_keras_model(name: str, model: Any, shapes: InputShapes) -> Graph:
    notes: list[str] = []
    traced, ends = trace(name, model, shapes, notes)
    variables = {id(variable.handle): variable for variable in traced.variables}
    constants = {}
    for outer, inner in traced.graph.captures:
        held = variables.get(id(outer), outer)
        constants[inner.op.name] = Tensor(inner.op.name, tuple(held.shape), held.dtype.name, constant=True)
    with quietly():
        graph = read_graph_def(need("tensorflow", name), name, traced.graph.as_graph_def(), ends, {}, constants)
    graph.format = "keras"
    graph.notes += notes
    return graph


def trace(name: str, model: Any, shapes: InputShapes, notes: list[str]) -> tuple[Any, Ends]:
    """The concrete function of one call."""
    tf, keras = need("tensorflow", name), need("keras", name)
    if (backend := keras.backend.backend()) != "tensorflow":
        raise EdgemeterError(name, f"Keras is running on {backend}", "Set KERAS_BACKEND=tensorflow")
    ports = getattr(model, "inputs", None)
    declared: dict[str, Declared] = {port.name: [size or "" for size in port.shape] for port in ports or ()}
    declared = declared or {key or "input": None for key in shapes or [""]}  # a subclass states no inputs
    sizes = resolve_inputs(name, declared, shapes, notes, resizable=False)
    dtypes = {port.name: port.dtype for port in ports or ()}
    specs = {key: tf.TensorSpec(sizes[key], dtypes.get(key, "float32"), key) for key in declared}

    def call(*inputs: Any) -> Any:
        structure = getattr(model, "input", None) if len(inputs) > 1 else None
        arranged = keras.tree.pack_sequence_as(structure, inputs) if structure is not None else list(inputs)
        return model(arranged if len(inputs) > 1 else inputs[0], training=False)

    with quietly():
        try:
            traced = tf.function(call, autograph=False).get_concrete_function(*specs.values())
        except Exception as error:
            raise EdgemeterError(name, f"it cannot be traced ({brief(error, 160)})", "Check --input-shape") from error
    inputs = {key: tensor.name for key, tensor in zip(specs, traced.inputs, strict=False)}
    names = getattr(model, "output_names", None) or ()
    keys = names if len(names) == len(traced.outputs) else [f"output_{i}" for i in range(len(traced.outputs))]
    return traced, Ends(inputs, {key: tensor.name for key, tensor in zip(keys, traced.outputs, strict=True)})
