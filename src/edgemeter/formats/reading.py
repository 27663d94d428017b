"""Recognise a model by its content, and read it."""

import mmap
import struct
from collections.abc import Mapping

import numpy as np

from edgemeter.formats.flatbuffer import Bytes
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.graph.model import Graph, Shape, Tensor
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import StrPath, open_input

Known = Mapping[str, tuple[Shape, str]]  # shapes and types that a runtime reported

_EXPORT = "Export the model to TFLite or ONNX"
_OTHER_FILES = (
    ((b"version https://git-lfs",), "a Git LFS pointer", "Run `git lfs pull`"),
    ((b"<!doctype", b"<html", b"<?xml"), "a web page", "Download the raw file"),
    ((b"pk\x03\x04",), "a zip archive, such as a PyTorch or Keras file", _EXPORT),
    ((b"\xfd7zxz", b"\x1f\x8b", b"bzh"), "a compressed file", "Unpack it first"),
    ((b"\x89hdf",), "an HDF5 file", _EXPORT),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a Python pickle", _EXPORT),
    ((b'{"format":"edgemeter.',), "a file of edgemeter's results", "Name a model"),
)
_DAMAGE = (ValueError, LookupError, struct.error, ArithmeticError, TypeError, AttributeError, RuntimeError)


def read_model(
    path: StrPath,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
    known: Known | None = None,
) -> Graph:
    with open_input(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if hasattr(mmap, "MADV_RANDOM"):
            data.madvise(mmap.MADV_RANDOM)  # read-ahead would pull in the weights
        return read_bytes(str(path), data, input_shapes, signature, known)


def read_bytes(
    name: str,
    data: Bytes,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
    known: Known | None = None,
) -> Graph:
    kind = _recognise(name, data[:64])
    try:
        if kind == "TFLite":
            from edgemeter.formats.tflite_reader import read_tflite

            shapes = None if known is None else {key: shape for key, (shape, _) in known.items()}
            return read_tflite(name, data, input_shapes or {}, signature, shapes)
        if signature is not None:
            raise EdgemeterError(name, "ONNX models have no signatures", "Leave out --signature")
        from edgemeter.formats.onnx_reader import read_onnx

        return read_onnx(name, data, input_shapes or {}, known)
    except _DAMAGE as error:
        plain = isinstance(error, ValueError) and not isinstance(error, UnicodeError)
        reason = brief(error, 120) if plain else "its structure is incomplete"
        cause = f"the {kind} model is cut short or damaged ({reason})"
        raise EdgemeterError(name, cause, "Download or export it again") from error


def is_model_file(path: StrPath) -> bool:
    """Whether a file is meant as a model, by its content or, for a broken one, by its name."""
    with open_input(path) as file:
        head = file.read(64)
    try:
        return bool(_recognise(str(path), head))
    except EdgemeterError:
        return str(path).lower().endswith((".tflite", ".onnx", ".pb", ".pt", ".pt2", ".keras", ".xz"))


def _recognise(name: str, head: bytes) -> str:
    if head[4:8] == b"TFL3":
        return "TFLite"
    # An ONNX file opens with a small IR version; a SavedModel opens with 1 and then a large message.
    if len(head) > 2 and head[0] == 8 and 2 <= head[1] < 32:
        return "ONNX"
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for prefixes, what, fix in _OTHER_FILES:
        if start.startswith(prefixes):
            raise EdgemeterError(name, f"this is {what}, not a TFLite or ONNX model", fix)
    raise EdgemeterError(name, "not a TFLite or ONNX model", _EXPORT)


def denormal_weights(graph: Graph) -> list[str]:
    """The float32 weights in which at least 1% of a sample is denormal. CPUs can be many times slower on those."""
    if graph.path is None:
        return []
    tensors = {tensor: None for node in graph.walk() for tensor in node.inputs if tensor.constant}
    with open_input(graph.path) as file:

        def sample(tensor: Tensor) -> bytes:
            if tensor.offset is None:
                return b"" if tensor.value is None else bytes(tensor.value.tobytes())
            file.seek(tensor.offset)
            return file.read(4 * min(tensor.size, 1024))

        found = []
        for tensor in tensors:
            if tensor.dtype == "float32" and not tensor.sparse and tensor.size > 1:
                data = sample(tensor)
                bits = np.frombuffer(data, "<u4", len(data) // 4) & 0x7FFFFFFF
                if bits.size and np.mean((bits > 0) & (bits < 0x00800000)) >= 0.01:
                    found.append(tensor.name)
    return found
