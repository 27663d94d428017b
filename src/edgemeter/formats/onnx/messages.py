"""ONNX's protobuf messages, and the plain values in them.

`import onnx` takes several times as long as a whole prediction, so only its generated module is loaded here.
The classes are the same objects that the onnx package has, whichever is imported first.
"""

from importlib import machinery, util
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgemeter.formats.onnx.ops import DTYPES
from edgemeter.graph.model import Shape, checked_shape

if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    _spec = machinery.PathFinder.find_spec("onnx_ml_pb2", util.find_spec("onnx").submodule_search_locations)
    pb = util.module_from_spec(_spec)
    _spec.loader.exec_module(pb)

__all__ = ["READABLE", "array_of", "attributes_of", "dtype_of", "fixed_shape", "pb"]

# The field that holds an attribute's value, by the attribute's type.
_FIELD_NAMES = "f i s t g floats ints strings tensors graphs sparse_tensor sparse_tensors tp"
_FIELDS = dict(enumerate(_FIELD_NAMES.split(), 1))
# The field that holds a tensor's elements where `raw_data` does not.
READABLE = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}
READABLE |= dict.fromkeys(("float16", "int8", "uint8", "int16", "int32", "bool"), "int32_data")


def dtype_of(code: int) -> str:
    return DTYPES[code] if 0 <= code < len(DTYPES) else "unknown"


def fixed_shape(kind: pb.TypeProto) -> Shape | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    if not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
        return None
    return checked_shape(dim.dim_value for dim in dims)


def array_of(tensor: pb.TensorProto) -> NDArray[Any]:
    """Of a tensor whose type is READABLE."""
    dtype = dtype_of(tensor.data_type)
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims)
    elements = np.array(getattr(tensor, READABLE[dtype])).reshape(tensor.dims)
    return elements.astype(np.uint16).view(dtype) if dtype == "float16" else elements.astype(dtype)


def attributes_of(node: pb.NodeProto) -> dict[str, Any]:
    """Text as str, and lists as tuples."""
    found = {}
    for attribute in node.attribute:
        field = _FIELDS.get(attribute.type)
        value: Any = field and getattr(attribute, field)
        if field == "s":
            value = value.decode("utf-8", "replace")
        elif field and field.endswith("s"):
            value = tuple(value)
        found[attribute.name] = value
    return found
