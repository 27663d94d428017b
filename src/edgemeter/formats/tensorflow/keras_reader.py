"""A Keras model to a Graph, through the TensorFlow graph of one call in inference mode."""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.format import ReadOptions
from edgemeter.formats.input_shapes import Declared, InputShapes, resolve_inputs
from edgemeter.formats.tensorflow.ends import Ends
from edgemeter.formats.tensorflow.keras2 import upgrade
from edgemeter.formats.tensorflow.reader import read_graph_def
from edgemeter.graph.model import Graph, Tensor
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.scratch import ScratchFolder

_SAFE_FROM = (3, 12)  # earlier releases run code from a file in spite of safe mode
_EXPORT = "Pass the model in Python, or give the SavedModel that `model.export` writes"


def load_keras(path: str) -> Any:
    need("tensorflow", path)
    keras = need("keras", path)
    if tuple(map(int, keras.__version__.split(".")[:2])) < _SAFE_FROM:
        raise EdgemeterError(path, f"Keras {keras.__version__} can run code from a file", "Run `pip install -U keras`")
    suffix = ".keras" if zipfile.is_zipfile(path) else ".h5"
    with quietly(), ScratchFolder() as folder:
        copy = os.path.join(folder, f"model{suffix}")  # Keras goes by the name
        try:
            (_upgraded_h5 if suffix == ".h5" else _upgraded_zip)(path, copy)
            return keras.saving.load_model(copy, compile=False, safe_mode=True)
        except Exception as error:  # a layer's own code can raise anything
            if "arbitrary code" in str(error):
                raise EdgemeterError(path, "it holds Python code, which is never run", _EXPORT) from error
            reason = str(error).rpartition("Exception encountered:")[2]  # it follows the whole of the layer's settings
            raise EdgemeterError(path, f"Keras cannot load it ({brief(reason, 200)})", _EXPORT) from error


def _upgraded(settings: str | bytes) -> str:
    upgrade(model := json.loads(settings))
    return json.dumps(model)


def _upgraded_h5(path: str, copy: str) -> None:
    with need("h5py", path).File(shutil.copyfile(path, copy), "r+") as file:
        if "model_config" in file.attrs:
            file.attrs["model_config"] = _upgraded(file.attrs["model_config"])


def _upgraded_zip(path: str, copy: str) -> None:
    with zipfile.ZipFile(path) as old:
        if "metadata.json" not in old.namelist() or not re.search(rb'version": *"2', old.read("metadata.json")):
            shutil.copyfile(path, copy)
            return
        with zipfile.ZipFile(copy, "w") as new:
            for name in old.namelist():
                new.writestr(name, _upgraded(old.read(name)) if name == "config.json" else old.read(name))


def layers_of(model: Any) -> list[Any]:
    """With those of nested models, and the cells of recurrent layers."""
    return list(model._flatten_layers())


@contextmanager
def in_float32(model: Any, notes: list[str]) -> Iterator[None]:
    """Mixed precision is a way to train. The weights are float32, and so is what the converters take."""
    mixed = [(layer, layer.dtype_policy) for layer in layers_of(model) if layer.dtype_policy.name.startswith("mixed_")]
    if mixed:
        notes.append(f"its {mixed[0][1].name} layers were taken in float32, which their weights are in")
    try:
        for layer, _ in mixed:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in mixed:
            layer.dtype_policy = policy


def read_keras_file(path: str, options: ReadOptions) -> Graph:
    return read_keras_model(path, load_keras(path), options.input_shapes)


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

    with quietly(), in_float32(model, notes):
        try:
            traced = tf.function(call, autograph=False).get_concrete_function(*specs.values())
        except Exception as error:
            raise EdgemeterError(name, f"it cannot be traced ({brief(error, 160)})", "Check --input-shape") from error
    inputs = {key: tensor.name for key, tensor in zip(specs, traced.inputs, strict=False)}
    results = traced.structured_outputs  # a dict is flattened in the order of its sorted keys
    names = sorted(results) if isinstance(results, Mapping) else getattr(model, "output_names", None) or ()
    names = names if len(set(names)) == len(names) else ()
    keys = names if len(names) == len(traced.outputs) else [f"output_{i}" for i in range(len(traced.outputs))]
    return traced, Ends(inputs, {key: tensor.name for key, tensor in zip(keys, traced.outputs, strict=True)})
