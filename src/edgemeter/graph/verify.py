"""What each op must have, and the check of a Graph against that."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from edgemeter.graph.model import ITEM_BYTES, DamagedModel, Graph, Node
from edgemeter.graph.ops import OPS


class Schema(NamedTuple):
    inputs: int = 1  # at least
    rank: int = 0  # of the first input and of the result, at least
    attrs: Mapping[str, Any] = {}  # with the type of each. A tuple holds whole numbers


_LAYOUT = {"channels_last": bool}
_WINDOW = _LAYOUT | dict.fromkeys(("kernel", "strides", "dilations", "pads"), tuple)
_AXES = (tuple, type(None))  # None: all of them

# By the op, or else by its family.
SCHEMAS = {
    "conv": Schema(2, 3, _WINDOW | {"groups": Integral}),
    "pool": Schema(1, 3, _WINDOW),
    "matmul": Schema(2, 0, {"depth": Integral}),
    "recurrent": Schema(2, 1, dict.fromkeys(("hidden", "steps", "batch", "directions"), Integral)),
    "attention": Schema(
        1, 1, dict.fromkeys(("heads", "kv_heads", "queries", "keys", "query_size", "projected_from"), Integral)
    ),
    "lrn": Schema(1, 2, _LAYOUT | {"size": Integral}),
    "batch_norm": Schema(1, 1, _LAYOUT),
    "reduce": Schema(1, 0, {"axes": _AXES}),
    "resize": Schema(1, 2, _LAYOUT | {"mode": str}),
    "transpose": Schema(1, 0, {"perm": _AXES}),
    "rearrange": Schema(1, 1),
    "concat": Schema(1, 1, {"axis": Integral}),
    "pack": Schema(1, 0, {"axis": Integral}),
    "unpack": Schema(1, 0, {"axis": Integral}),
    "pad": Schema(1, 0, {"mode": str}),
    "gather": Schema(2),
    "gather_nd": Schema(2),
    "detection": Schema(2),
    "fill": Schema(0),
    "variable": Schema(0),
}


def verify(graph: Graph) -> None:
    """Raises DamagedModel for the first op that could not be sized. Ops with open shapes are never sized."""
    for node in graph.walk():
        if node.op not in OPS:
            raise DamagedModel(f"{node.name} has the op {node.op!r}, which edgemeter lacks")
        is_open = any(tensor.shape is None for tensor in (*node.inputs, *node.outputs))
        if not is_open and OPS[node.op].family not in ("opaque", "control") and (fault := next(_faults(node), None)):
            raise DamagedModel(f"the {node.source_op} {node.name} {fault}")


def _faults(node: Node) -> Iterator[str]:
    """Each check relies on those before it, so only the first fault may be taken."""
    family, attrs = OPS[node.op].family, node.attrs
    schema = SCHEMAS.get(node.op) or SCHEMAS.get(family) or Schema()
    if len(node.inputs) < schema.inputs:
        yield f"has {len(node.inputs)} inputs, and needs {schema.inputs}"
    if not node.outputs and (node.op != "variable" or not node.inputs):
        yield "has no result"
    yield from (f"has a tensor of type {t.dtype}" for t in (*node.inputs, *node.outputs) if t.dtype not in ITEM_BYTES)
    for name, kind in schema.attrs.items():
        value = attrs.get(name, NotImplemented)
        parts = value if isinstance(value, tuple) else ()
        if not isinstance(value, kind) or not all(isinstance(each, Integral) for each in parts):
            yield f"has no valid {name}"
    if not node.inputs or not node.outputs:
        return
    source, result = node.inputs[0].dims, node.outputs[0].dims
    if min(len(source), len(result)) < schema.rank:
        yield f"needs tensors with at least {schema.rank} axes"
    if "kernel" in schema.attrs:
        axes = {len(source) - 2, len(result) - 2, len(attrs["pads"]) / 2}
        if len(axes | {len(attrs[key]) for key in ("kernel", "strides", "dilations")}) > 1:
            yield "has a window that does not fit its tensors' axes"
        if min(*attrs["kernel"], *attrs["strides"], *attrs["dilations"], attrs.get("groups", 1)) < 1:
            yield "has a kernel, a stride, a dilation or groups below 1"
    perm = attrs["perm"] if family == "transpose" else None
    if perm and (not source or sorted(axis % len(source) for axis in perm) != list(range(len(source)))):
        yield "does not name each axis once"
    if family == "attention" and min(attrs["heads"], attrs["queries"]) < 1:
        yield "has no heads or no queries"
    if any(tensor.size for tensor in node.outputs):
        can_be_empty = node.op in ("concat", "pad", "fill", "range") or family in ("reduce", "matmul", "reshape")
        if not can_be_empty and not (node.inputs[0].size and node.outputs[0].size):
            yield "makes a result from an empty tensor"
        indexed = node.inputs[-1].dims if node.op == "gather_nd" else result if node.op == "pack" else source
        if node.op in ("gather", "gather_nd", "pack", "unpack") and not indexed:
            yield "indexes a scalar"
    if family == "detection" and len(node.inputs[1].dims) < 2:
        yield "has scores without classes"
