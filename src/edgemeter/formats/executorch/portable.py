"""The ops that no delegate took. They are ATen's, with their arguments by position."""

import re
from collections.abc import Sequence
from typing import Any

from edgemeter.formats.executorch import VIEW
from edgemeter.formats.torch import ops as torch_ops
from edgemeter.formats.torch.reader import described
from edgemeter.graph.model import Node, Tensor, reading_op
from edgemeter.graph.ops import Op

# The names of the arguments after the first, as far as any is needed.
_ARGUMENTS = {
    "convolution": "weight bias stride padding dilation transposed output_padding groups",
    "avg_pool2d": "kernel_size stride padding",
    "max_pool2d_with_indices": "kernel_size stride padding dilation",
    "native_layer_norm": "normalized_shape",
    "native_group_norm": "weight bias N C HxW group",
    "permute": "dims",
    "transpose": "dim0 dim1",
    "slice": "dim start end step",
    "topk": "k dim",
    "constant_pad_nd": "pad value",
    "pow": "exponent",
    **dict.fromkeys(("cat", "stack", "unbind", "select", "index_select", "gather", "scatter", "scatter_add"), "dim"),
    **dict.fromkeys(("split", "split_with_sizes"), "sizes dim"),
    **dict.fromkeys(("hardtanh", "clamp"), "min max"),
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div", "eq", "ne", "gt", "ge", "lt", "le"), "other"),
    **{f"quantized_decomposed.{way}_per_tensor": "scale zero_point" for way in ("quantize", "dequantize")},
}
_ALONG_AXES = "reduce", "rows"  # families whose second argument is `dim`
_IN_ATEN = {
    "executorch_prim.et_view": VIEW,
    "dim_order_ops._to_dim_order_copy": "_to_copy",
    "dim_order_ops._clone_dim_order": "clone",
    "dim_order_ops._empty_dim_order": "empty",
}


def nodes_of(operator: str, values: Sequence[Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Node]:
    """`operator` is as in `aten::permute_copy`, where what would be a view is a copy."""
    name = operator.removeprefix("aten::").replace("::", ".")
    name = _IN_ATEN.get(name) or re.sub(r"(?<!^_to)_copy$", "", name)
    op = torch_ops.to_op(name)
    op = Op.RESHAPE if op == Op.IDENTITY or name == VIEW else op  # even a clone or an alias is a copy here
    names = _ARGUMENTS.get(name, "dim" if op.family in _ALONG_AXES else "").split()
    given = {key: value for key, value in zip(names, values[1:], strict=False) if value is not None}
    with reading_op(name, outputs[0].name):
        return described(Node(outputs[0].name, op, name, tuple(inputs), tuple(outputs)), given)
