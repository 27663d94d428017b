"""Whole TFLite models, weights and appended files included."""

import io
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgemeter.formats.archives import zip_member, zip_names
from edgemeter.formats.extras import need
from edgemeter.formats.tflite.ops import BUILTINS


def load_tflite(data: bytes) -> Any:
    """The schema's objects, with every buffer inside and every op's code in the field that new tools read."""
    model = need("ai_edge_litert.tools.flatbuffer_utils", "rewriting a TFLite file").read_model_from_bytearray(
        bytearray(data)
    )
    for code in model.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    return model


def packed(model: Any) -> bytes:
    """The file. Equal weights are stored once."""
    from ai_edge_litert.tools import flatbuffer_utils

    contents = [b"" if buffer.data is None else bytes(buffer.data) for buffer in model.buffers]
    firsts: dict[bytes, int] = {}
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors or ()):
        if contents[tensor.buffer] and not tensor.isVariable:
            tensor.buffer = firsts.setdefault(contents[tensor.buffer], tensor.buffer)
    used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors or ()}
    used.update([each.buffer for each in model.metadata or ()], model.metadataBuffer or ())
    for index, (buffer, content) in enumerate(zip(model.buffers, contents, strict=True)):
        # As arrays, they are copied whole and not a byte at a time.
        buffer.data = np.frombuffer(content, np.uint8) if content and index in used else None
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def widen_halves(model: Any) -> None:
    """Weights that are stored as float16, and dequantized as the model loads, become float32 constants."""
    from ai_edge_litert import schema_py_generated as schema

    for subgraph in model.subgraphs:
        kept = []
        for operator in subgraph.operators or ():
            half = subgraph.tensors[operator.inputs[0]] if op_name(model, operator) == "DEQUANTIZE" else None
            if (
                half
                and half.type == schema.TensorType.FLOAT16
                and (data := model.buffers[half.buffer].data) is not None
            ):
                floats = np.frombuffer(bytes(data), np.float16).astype(np.float32)
                model.buffers.append(schema.BufferT(data=floats.view(np.uint8)))
                subgraph.tensors[operator.outputs[0]].buffer = len(model.buffers) - 1
            else:
                kept.append(operator)
        read = {slot for operator in kept for slot in operator.inputs or ()}.union(subgraph.outputs or ())
        for slot, tensor in enumerate(subgraph.tensors or ()):
            if slot not in read and tensor.type == schema.TensorType.FLOAT16:
                tensor.buffer = 0
                tensor.shape = [0]
        subgraph.operators = kept


def op_name(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    return str(
        code.customCode.decode(errors="replace")
        if code.customCode
        else BUILTINS[min(code.builtinCode, len(BUILTINS) - 1)]
    )


def new_signature(model: Any, key: str, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    """For the first subgraph, with these names for its inputs and outputs."""
    from ai_edge_litert import schema_py_generated as schema

    def entries(names: Sequence[str], slots: Sequence[int]) -> list[Any]:
        return [schema.TensorMapT(name=n.encode(), tensorIndex=int(slot)) for n, slot in zip(names, slots, strict=True)]

    main = model.subgraphs[0]
    return schema.SignatureDefT(entries(inputs, main.inputs), entries(outputs, main.outputs), key.encode(), 0)


def with_appended_files(data: bytes, original: str) -> bytes:
    """A model with metadata carries its labels and vocabularies as a zip archive at its end."""
    if not zipfile.is_zipfile(original):
        return data
    whole = io.BytesIO(data)
    with zipfile.ZipFile(whole, "a") as archive:
        for name in zip_names(original):
            archive.writestr(zipfile.ZipInfo(name), zip_member(original, name))
    return whole.getvalue()
