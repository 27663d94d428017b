"""Giving each kernel its key and its size."""

from functools import cache
from math import prod
from operator import attrgetter

import msgspec

from edgemeter.graph.attrs import MatMul
from edgemeter.graph.dtypes import BLOCK_DTYPES, ITEM_BYTES
from edgemeter.graph.model import Tensor
from edgemeter.graph.ops import WEIGHTED_FAMILIES, Op, ops_named
from edgemeter.lowering.images import as_converted
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.loops import SIZERS
from edgemeter.lowering.portable import portable_key
from edgemeter.lowering.rows import CLAMPS, PACKED_PRECISIONS, KernelKey, Size

_SAMPLES_INPUT = ops_named("gather gather_nd gather_elements slice shape")
_NAMED_BY_RESULT = ops_named("select quantize fill range one_hot scatter layer_norm")
_COUNTS = ("rows", "columns", "depth", "groups", "taps", "window_span", "width", "hidden", "reduced", "inner_length")

# The sizers of these families read only the fields of `_form_of`, and the shapes and types of the tensors.
_SIZED_BY_SHAPES = frozenset(("conv", "pool", "binary", "unary", "reduce"))
_form_of = attrgetter("op", "attrs", "order", "layout", "input_layout", "epilogue", "from_qdq")
MOST_REMEMBERED = 1 << 14
_sized: dict[tuple[object, ...], tuple[KernelKey, Size]] = {}


def size_kernels(graph: KernelGraph) -> None:
    """A kernel with an empty result is dropped. Equal kernels may share one Size, so it must not be changed."""
    if len(_sized) > MOST_REMEMBERED:
        _sized.clear()
    static = graph.static
    batch = graph.batch()
    for kernel in [kernel for kernel in graph.kernels if not kernel.dead]:
        if not kernel.outputs:  # assigning a variable writes what it reads
            kernel.outputs = kernel.inputs[-1:]
        result = kernel.outputs[0]
        data = kernel.inputs[0] if kernel.inputs else result
        reuses_input = graph.uses.get(data) == 1 and data in graph.producer
        if (
            kernel.family not in _SIZED_BY_SHAPES
            or result.quantization
            or len(kernel.outputs) > 1
            or kernel.is_portable
        ):
            _size(graph, kernel, batch, reuses_input)
            continue
        signature: tuple[object, ...] = _form_of(kernel), result.shape, result.dtype, batch, reuses_input
        for tensor in kernel.inputs:
            signature += tensor.shape, tensor.dtype, tensor.constant or tensor in static
        if known := _sized.get(signature):
            kernel.key, kernel.size = known
        elif _size(graph, kernel, batch, reuses_input):
            _sized[signature] = kernel.key, kernel.size


def _size(graph: KernelGraph, kernel: KernelNode, batch: int, reuses_input: bool) -> bool:
    """Returns whether it is still a kernel."""
    inputs = kernel.inputs
    result = kernel.outputs[0]
    writes = prod(result.shape or ()) if len(kernel.outputs) == 1 else sum(tensor.size for tensor in kernel.outputs)
    if not writes and kernel.node.outputs:
        graph.drop(kernel)
        return False
    family = kernel.family
    if family == "attention":
        _split_attention(graph, kernel, batch)
        return False

    variant, size = SIZERS[family](graph, as_converted(kernel) if kernel.order else kernel)
    if not (size.rows > 0 and size.columns > 0 and size.depth > 0 and size.groups > 0 and size.taps > 0):
        _raise_to_one(size, kernel)
    size.writes = writes
    size.batch = batch
    size.reuses_input = float(reuses_input)
    for tensor in inputs:
        if tensor.constant or tensor in graph.static:
            size.weight_bytes += prod(tensor.shape or ()) * ITEM_BYTES[tensor.dtype]
        else:
            size.reads += prod(tensor.shape or ())
            size.operands += 1

    op = kernel.op
    weights = inputs[1].dtype if family in WEIGHTED_FAMILIES else ""
    if family == "matmul":
        op = Op.DENSE if graph.is_static(inputs[1]) else Op.MATMUL
        weights = _packed_precision(kernel.attrs) or weights
        size.weight_bytes *= kernel.attrs.experts / inputs[1].dims[0] if kernel.attrs.experts else 1
    elif op in _SAMPLES_INPUT:
        size.reads = writes
        size.weight_bytes = 0
    kernel.key, size.item_bytes, size.clamp, size.curve, size.residual = _typed(
        op, variant, (inputs[0] if inputs else result).dtype, weights, result.dtype, kernel.from_qdq, kernel.epilogue
    )
    if kernel.is_portable:
        kernel.key = portable_key(kernel, size)
    kernel.size = size
    return True


def _raise_to_one(size: Size, kernel: KernelNode) -> None:
    for name in _COUNTS:
        if getattr(size, name) < 0:  # `verify` then names the damage
            raise ValueError(f"{kernel.node.name} has a negative size")
        setattr(size, name, max(getattr(size, name), 1))


def _packed_precision(product: MatMul) -> str | None:
    """Of weights in blocks. They are multiplied as integers, or else unpacked to floats."""
    if product.unpacks:
        return f"int{product.bits or 4}_float"
    return f"int{product.bits}{'_blocks' * (product.bits != 4)}" if product.bits else None


@cache
def _typed(
    op: Op, variant: str, data: str, weights: str, result: str, from_qdq: bool, epilogue: tuple[str, ...]
) -> tuple[KernelKey, float, int, int, int]:
    """All that follows from a kernel's op and types: its key, then item_bytes, clamp, curve and residual."""
    precision = result if op in _NAMED_BY_RESULT else data
    if weights in BLOCK_DTYPES or weights in PACKED_PRECISIONS:
        precision = weights
    elif weights and ITEM_BYTES[weights] < 1:
        precision = "int2" if weights.endswith("2") else "int4"
    elif "int" in weights and not ("int" in data and result == data):
        precision = "dynamic"
    elif precision == "int8" and from_qdq:
        precision = "qdq"
    if op == Op.CONV and variant.removeprefix("blocked_").startswith(("taps", "wide")):
        op = Op.DEPTHWISE_CONV
    elif op == Op.DEPTHWISE_CONV and variant.endswith("pointwise"):
        op = Op.CONV
    clamp = int(not CLAMPS.isdisjoint(epilogue))
    residual = int("residual" in epilogue)
    apart = clamp and variant.startswith("blocked") and "relu" not in epilogue  # those kernels hold only a ReLU
    curve = int(len(epilogue) > clamp + residual)
    return KernelKey.of(op, precision, variant), ITEM_BYTES[data], clamp + apart, curve, residual


def _split_attention(graph: KernelGraph, whole: KernelNode, batch: int) -> None:
    """A fused attention op does the work of its parts, with the scores in a buffer between them."""
    attrs = whole.attrs
    result = whole.outputs[0]
    heads = result.dims[0] * attrs.heads
    queries, keys = attrs.queries, attrs.keys
    depth, key_depth = (max(size // (heads * queries), 1) for size in (result.size, attrs.query_size))
    dtype = result.dtype if "float" in result.dtype else "float32"
    scores = Tensor(f"{result.name}/scores", (heads, queries, keys), dtype)
    shared = keys * attrs.kv_heads / (queries * attrs.heads)  # keys and values, the cache included, per query
    parts = [
        (Op.MATMUL, Size(queries, keys, key_depth, heads, reads=(1 + shared) * attrs.query_size, writes=scores.size)),
        (Op.SOFTMAX, Size(heads * queries, keys, reads=scores.size, writes=scores.size)),
        (Op.MATMUL, Size(queries, depth, keys, heads, reads=scores.size + shared * result.size, writes=result.size)),
    ]
    if attrs.is_flash:
        reads = parts[0][1].reads + shared * result.size
        parts = [(Op.MATMUL, Size(queries, keys, key_depth + depth, heads, reads=reads, writes=result.size))]
    if features := attrs.projected_from:
        width = 3 * result.dims[-1]
        size = Size(3 * result.size // width, width, features, reads=whole.inputs[0].size, writes=3 * result.size)
        size.weight_bytes = width * features * ITEM_BYTES[dtype]
        parts.insert(0, (Op.DENSE, size))
    if cache := sum(tensor.size for tensor in whole.outputs[1:3] if tensor.shape):  # it returns the keys and values
        lines = result.dims[0] * attrs.kv_heads * 2
        parts.insert(0, (Op.CONCAT, Size(lines, cache // lines, inner_length=depth, reads=cache, writes=cache)))
    whole.dead = True
    for index, (op, size) in enumerate(parts, 1 - len(parts)):  # the last one's is 0
        part = graph.add(whole.node, whole.place + index / 16, whole.times)
        part.inputs = whole.inputs if index < -1 or attrs.is_flash else (*whole.inputs, scores)
        part.outputs = {0: whole.outputs, -2: (scores,)}.get(index, ())
        part.op = op
        part.family = op.family
        reads_keys = attrs.is_flash or index == -2
        part.key = KernelKey.of(op, (reads_keys and attrs.cache_dtype) or dtype, "flash" * attrs.is_flash)
        part.size = msgspec.structs.replace(size, item_bytes=ITEM_BYTES[dtype], operands=1, batch=batch)
