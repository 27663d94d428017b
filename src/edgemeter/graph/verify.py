"""The check of a Graph against its ops' schemas."""

from collections.abc import Iterator

import msgspec

from edgemeter.graph.attrs import Attention, Transpose, Window
from edgemeter.graph.dtypes import DTYPES
from edgemeter.graph.model import DamagedModel, Graph, Node
from edgemeter.graph.ops import Op, ops_named

_CAN_START_EMPTY = ops_named("concat pad fill range")
_INDEXING = ops_named("gather gather_nd pack unpack")


def verify(graph: Graph) -> None:
    """Raises DamagedModel for the first op that could not be sized. Ops with open shapes are never sized."""
    for node in graph.walk():
        if not isinstance(node.op, Op):
            raise DamagedModel(f"{node.name} has the op {node.op!r}, which is not a member of Op")
        is_open = any(tensor.shape is None for tensor in (*node.inputs, *node.outputs))
        if not is_open and node.op.family != "opaque" and (fault := next(_faults(node), None)):
            raise DamagedModel(f"the {node.source_op} {node.name} {fault}")


def _faults(node: Node) -> Iterator[str]:
    """Each check relies on those before it, so only the first fault may be taken."""
    op, attrs, schema = node.op, node.attrs, node.op.schema
    if type(attrs) not in schema.attrs:
        yield f"needs attributes of the type {schema.attrs[0].__name__}"
    try:
        msgspec.convert(attrs and msgspec.structs.asdict(attrs), type(attrs))
    except msgspec.ValidationError as error:
        yield f"has an invalid attribute: {error}"
    if op.family == "control":
        return
    if len(node.inputs) < schema.inputs:
        yield f"has {len(node.inputs)} inputs, and needs {schema.inputs}"
    if not node.outputs and (op is not Op.VARIABLE or not node.inputs):
        yield "has no result"
    for tensor in (*node.inputs, *node.outputs):
        if tensor.dtype not in DTYPES:
            yield f"has a tensor of type {tensor.dtype}"
        if (tensor.dims or (1,))[-1] % DTYPES[tensor.dtype].block_elements:
            yield f"has a {tensor.dtype} tensor whose rows are not whole blocks"
    if node.inputs and node.outputs:
        yield from _shape_faults(node)


def _shape_faults(node: Node) -> Iterator[str]:
    op, attrs, source, result = node.op, node.attrs, node.inputs[0].dims, node.outputs[0].dims
    if min(len(source), len(result)) < op.schema.rank:
        yield f"needs tensors with at least {op.schema.rank} axes"
    if isinstance(attrs, Window):
        counts = (len(attrs.kernel), len(attrs.strides), len(attrs.dilations), len(attrs.pads) / 2)
        if len({len(source) - 2, len(result) - 2, *counts}) > 1:
            yield "has a window that does not fit its tensors' axes"
        if min(*attrs.kernel, *attrs.strides, *attrs.dilations, attrs.groups) < 1:
            yield "has a kernel, a stride, a dilation or groups below 1"
    if op.family == "unary" and source != result:
        yield "changes the shape of its input"
    if op.family == "binary" and min(tensor.size for tensor in node.inputs) > node.outputs[0].size > 0:
        yield "has a result that is smaller than each of its inputs"
    perm = attrs.perm if isinstance(attrs, Transpose) else None
    if perm and (not source or sorted(axis % len(source) for axis in perm) != list(range(len(source)))):
        yield "does not name each axis once"
    if isinstance(attrs, Attention) and min(attrs.heads, attrs.queries) < 1:
        yield "has no heads or no queries"
    if any(tensor.size for tensor in node.outputs):
        can_be_empty = op in _CAN_START_EMPTY or op.family in ("reduce", "matmul", "reshape")
        sources = node.inputs if op.family == "binary" else node.inputs[:1]
        if not can_be_empty and not all(tensor.size for tensor in sources):
            yield "makes a result from an empty tensor"
        if not node.outputs[0].size:
            yield "has an empty first result"
        indexed = node.inputs[-1].dims if op is Op.GATHER_ND else result if op is Op.PACK else source
        if op in _INDEXING and not indexed:
            yield "indexes a scalar"
    if op.family == "detection" and len(node.inputs[1].dims) < 2:
        yield "has scores without classes"
