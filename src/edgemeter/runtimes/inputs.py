"""Valid inputs for a model: what the Graph says about each."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.records.errors import EdgemeterError, UsageError, brief, some
from edgemeter.records.files import StrPath, open_input, refuse_stand_in
from edgemeter.records.scratch import ScratchFolder

MAX_TENSOR_BYTES = 2 << 30
InputFiles = Mapping[str, StrPath]
Inputs = Any  # arrays or .npy files by the input's name, or one of them alone for a model with one input

_PASSES_INDICES = frozenset(("reshape", "identity", "cast", "slice", "select", "transpose", "unpack", "split"))


def named_inputs(given: Inputs | None) -> dict[str, Any]:
    return {} if given is None else dict(given) if isinstance(given, Mapping) else {"": given}


def as_array(subject: str, given: Any) -> NDArray[Any]:
    """From NumPy's arrays, a framework's tensors or nested lists."""
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(subject, f"it is not an array ({brief(error, 100)})", "Give arrays, or a path") from error
    if array.dtype.kind == "O":
        raise UsageError(subject, f"{brief(repr(given), 60)} is not an array of numbers", "Give arrays, or a path")
    return array


@contextmanager
def as_files(inputs: Mapping[str, Any]) -> Iterator[InputFiles]:
    """Arrays are saved for as long as this lasts, since a runtime's process reads files."""
    with ScratchFolder() if inputs else nullcontext("") as folder:
        files = dict(inputs)
        for number, (name, given) in enumerate(inputs.items()):
            if not isinstance(given, str | os.PathLike):
                files[name] = os.path.join(folder, f"the array for input {number + 1}.npy")
                np.save(files[name], as_array("inputs", given))
        yield files


def read_array(path: StrPath) -> NDArray[Any]:
    with open_input(path) as file:
        if not (head := file.read(512)).startswith(b"\x93NUMPY"):
            refuse_stand_in(path, head)
            raise EdgemeterError(path, "not a .npy file", "Save the input with numpy.save")
    try:
        return cast(NDArray[Any], np.load(path, mmap_mode="r", allow_pickle=False))
    except Exception as error:  # the header parser raises many types
        raise EdgemeterError(path, f"not a plain array ({brief(error)})", "Save numbers with numpy.save") from error


def read_inputs(given: Inputs | None) -> dict[str, NDArray[Any]]:
    return {name: _array(each) for name, each in named_inputs(given).items()}


def _array(given: Any) -> NDArray[Any]:
    if isinstance(given, str | os.PathLike):
        return read_array(given)
    return given if isinstance(given, np.memmap) else as_array("inputs", given)


def fitted_inputs(graph: Graph, given: Mapping[str, Any]) -> dict[str, Any]:
    """These files or arrays by their inputs' names, once each is known to fit."""
    tensors = {tensor.name: tensor for tensor in graph.inputs}
    only = next(iter(tensors)) if len(tensors) == 1 else ""
    if "" in given and only and only in given:
        raise UsageError("--input", f"input {only} is given two files", "Give it one")
    named = {name or only: each for name, each in given.items()}
    for name, each in named.items():
        if name not in tensors:
            raise EdgemeterError(graph.name, f"no input is called {name!r}", f"Use one of: {some(list(tensors), 10)}")
        subject = each if isinstance(each, str | os.PathLike) else getattr(each, "filename", None) or "inputs"
        _check_array(subject, _array(each), tensors[name])
    return named


def describe_inputs(graph: Graph, files: InputFiles, seed: int) -> list[dict[str, Any]]:
    """What the child process needs to make each input."""
    files = fitted_inputs(graph, files)
    for tensor in (*graph.inputs, *(t for node in graph.nodes for t in node.outputs if t.shape is not None)):
        if tensor.nbytes > MAX_TENSOR_BYTES:
            cause = f"tensor {tensor.name} of shape {list(tensor.dims)} is over the {MAX_TENSOR_BYTES >> 30} GB limit"
            raise EdgemeterError(graph.name, cause, "Use a smaller input")
    specs = []
    for position, tensor in enumerate(graph.inputs):
        spec: dict[str, Any] = {"name": tensor.name, "slot": tensor.slot, "shape": tensor.dims, "dtype": tensor.dtype}
        if tensor.name in files:
            spec["file"] = os.path.abspath(files[tensor.name])
        else:
            spec.update(seed=[seed, position], range=_valid_range(graph, tensor))
        specs.append(spec)
    return specs


def _check_array(path: StrPath, array: NDArray[Any], tensor: Tensor) -> None:
    if array.shape != tensor.shape:
        cause = f"its shape {list(array.shape)} is not input {tensor.name}'s {list(tensor.dims)}"
        raise EdgemeterError(path, cause, "Reshape the array")
    if tensor.dtype == "string":
        fits = array.dtype.kind in "US"
    elif "int" in tensor.dtype and array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(tensor.dtype)
        fits = limits.min <= int(array.min()) and int(array.max()) <= limits.max
    else:
        fits = array.dtype.kind in "biufc" and np.can_cast(array.dtype, tensor.dtype, "same_kind")
    if not fits:
        cause = f"its {array.dtype} values do not fit input {tensor.name}, which is {tensor.dtype}"
        raise EdgemeterError(path, cause, f"Save it as {tensor.dtype}")


def _valid_range(graph: Graph, tensor: Tensor) -> tuple[float, float]:
    """Both ends included. An integer that is not an image or an index is 1: a safe length, step and mask."""
    if tensor.dtype in ("int8", "uint8", "int16") and "mask" not in tensor.name.lower():
        limits = np.iinfo(tensor.dtype)
        return limits.min, limits.max
    if tensor.dtype == "bool" and tensor.value is not None:
        return (int(tensor.value.any()),) * 2
    if tensor.dtype == "bool":
        return (0, 1) if tensor.size > 1 else (0, 0)
    if "int" not in tensor.dtype:
        return 0.01, 1.0
    nodes = list(graph.walk())
    aliases = {tensor}
    for node in nodes:
        if node.op in _PASSES_INDICES and not aliases.isdisjoint(node.inputs[: 3 if node.op == Op.SELECT else 1]):
            aliases.update(node.outputs)
    uses = [node for node in nodes if not aliases.isdisjoint(node.inputs)]
    if rows := [count for node in uses if (count := _rows_indexed(node, aliases))]:
        return 0, min(rows) - 1
    for node in uses:  # a switch, such as a sample rate: take the first value that the model tests for
        if node.op == Op.EQUAL and tensor.size == 1:
            for other in node.inputs:
                if other.value is not None and other.size == 1:
                    return int(other.value.flat[0]), int(other.value.flat[0])
    return 1, 1


def _rows_indexed(node: Node, indices: set[Tensor]) -> int | None:
    table = node.inputs[0]
    if node.op.family != "copy" or not node.op.startswith("gather") or table in indices or not table.shape:
        return None
    if node.op == Op.GATHER:
        return table.shape[getattr(node.attrs, "axis", 0) % len(table.shape)]
    return min(table.shape)
