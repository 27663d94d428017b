"""What a cost model is told of a kernel: its key and its size."""

from functools import cache
from math import prod
from typing import NamedTuple

from edgemeter.graph.attrs import MatMul
from edgemeter.graph.dtypes import BLOCK_DTYPES, ITEM_BYTES
from edgemeter.graph.model import Tensor
from edgemeter.graph.ops import Op, ops_named
from edgemeter.lowering.images import as_converted
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.sizes import SIZERS, Loops

# A kernel's `size` holds these, in this order. Journals store all but the last two, by name.
SIZE_FIELDS = (
    *Loops._fields,
    "reads",  # elements of the inputs that change from run to run
    "writes",
    "item_bytes",
    "weight_bytes",
    "operands",
    "reuses_input",  # 1 when nothing else needs the input, so that the result may overwrite it
    "clamp",  # the three kinds of merged work; a clamp is 2 where it takes a pass of its own
    "curve",
    "residual",
    "batch",  # of the whole model
    "frames",  # of a 3-D convolution's result
)
WEIGHT_BYTES = SIZE_FIELDS.index("weight_bytes")
BLAS_ROWS = 32  # from which llama.cpp hands a product to BLAS, or to a GPU's tiles
CLAMPS = ops_named("relu relu6 clip")
WEIGHTED_FAMILIES = frozenset(("conv", "matmul", "recurrent"))
# With the bytes of a weight.
PACKED_PRECISIONS = {f"int{bits}_{way}": bits / 8 for bits in range(2, 9) for way in ("blocks", "float")}
_SAMPLES_INPUT = ops_named("gather gather_nd gather_elements slice shape")
_NAMED_BY_RESULT = ops_named("select quantize fill range one_hot scatter layer_norm")


class KernelKey(NamedTuple):
    """One cost model each. Files store it as `op/precision/variant`."""

    op: Op
    precision: str
    variant: str

    def __str__(self) -> str:
        return "/".join(self)


@cache
def parse_key(key: str) -> KernelKey:
    op, precision, variant = key.split("/")
    return KernelKey(Op(op), precision, variant)


def set_rows(graph: KernelGraph) -> None:
    """Gives each live kernel its key and its size. One with an empty result is dropped."""
    static, uses, producer = graph.static, graph.uses, graph.producer
    batch = next((max(each.dims[0], 1) for each in graph.inputs if len(each.shape or ()) > 1), 1)
    for kernel in [kernel for kernel in graph.kernels if not kernel.dead]:
        inputs, outputs, family = kernel.inputs, kernel.outputs, kernel.family
        if not outputs:  # assigning a variable writes what it reads
            kernel.outputs = outputs = inputs[-1:]
        result = outputs[0]
        writes = prod(result.shape or ()) if len(outputs) == 1 else sum(tensor.size for tensor in outputs)
        if not writes and kernel.node.outputs:
            graph.drop(kernel)
            continue
        if family == "attention":
            _split_attention(graph, kernel, batch)
            continue
        variant, loops = SIZERS[family](graph, as_converted(kernel) if kernel.order else kernel)
        if min(loops[:9]) <= 0:
            loops = _at_least_one(loops, kernel)
        reads = weight_bytes = operands = 0.0
        for tensor in inputs:
            if tensor.constant or tensor in static:
                weight_bytes += prod(tensor.shape or ()) * ITEM_BYTES[tensor.dtype]
            else:
                reads += prod(tensor.shape or ())
                operands += 1
        op, data, weights = kernel.op, inputs[0] if inputs else result, ""
        if family in WEIGHTED_FAMILIES:
            weights = inputs[1].dtype
            if family == "matmul":
                weights = _packed_precision(kernel.attrs) or weights
                weight_bytes *= kernel.attrs.experts / inputs[1].dims[0] if kernel.attrs.experts else 1
                op = Op.DENSE if graph.is_static(inputs[1]) else Op.MATMUL
        elif op in _SAMPLES_INPUT:
            reads, weight_bytes = writes, 0
        kernel.key, item_bytes, clamp, curve, residual = _form(
            op, variant, data.dtype, weights, result.dtype, kernel.from_qdq, kernel.epilogue
        )
        reuses = 1 if data in producer and uses.get(data) == 1 else 0
        is_volume = family == "conv" and len(result.shape or ()) == 5
        frames = result.dims[1 if kernel.attrs.channels_last else 2] if is_volume else 1
        amounts = reads, writes, item_bytes, weight_bytes, operands, reuses, clamp, curve, residual, batch, frames
        kernel.size = loops + amounts


def _at_least_one(loops: tuple[float, ...], kernel: KernelNode) -> tuple[float, ...]:
    if min(loops[:9]) < 0:  # `verify` then names the damage
        raise ValueError(f"{kernel.node.name} has a negative size")
    return (*(max(count, 1) for count in loops[:9]), *loops[9:]) if 0 in loops[:5] else loops


def _packed_precision(product: MatMul) -> str | None:
    """Of weights in blocks. They are multiplied as integers, or else unpacked to floats."""
    if product.unpacks:
        return f"int{product.bits or 4}_float"
    return f"int{product.bits}{'_blocks' * (product.bits != 4)}" if product.bits else None


@cache
def _form(
    op: Op, variant: str, data: str, weights: str, result: str, from_qdq: bool, epilogue: tuple[str, ...]
) -> tuple[str, float, int, int, int]:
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
    clamp, residual = int(not CLAMPS.isdisjoint(epilogue)), int("residual" in epilogue)
    apart = clamp and variant.startswith("blocked") and "relu" not in epilogue  # those kernels hold only a ReLU
    curve = int(len(epilogue) > clamp + residual)
    return str(KernelKey(op, precision, variant)), ITEM_BYTES[data], clamp + apart, curve, residual


def _split_attention(graph: KernelGraph, whole: KernelNode, batch: int) -> None:
    """A fused attention op does the work of its parts, with the scores in a buffer between them."""
    attrs, result, source = whole.attrs, whole.outputs[0], whole.inputs
    heads, queries, keys = result.dims[0] * attrs.heads, attrs.queries, attrs.keys
    depth, key_depth = (max(size // (heads * queries), 1) for size in (result.size, attrs.query_size))
    dtype = result.dtype if "float" in result.dtype else "float32"
    scores = Tensor(f"{result.name}/scores", (heads, queries, keys), dtype)
    shared = keys * attrs.kv_heads / (queries * attrs.heads)  # keys and values, the cache included, per query
    parts = [
        (Op.MATMUL, Loops(queries, keys, key_depth, heads), (1 + shared) * attrs.query_size, scores.size, 0),
        (Op.SOFTMAX, Loops(heads * queries, keys), scores.size, scores.size, 0),
        (Op.MATMUL, Loops(queries, depth, keys, heads), scores.size + shared * result.size, result.size, 0),
    ]
    if features := attrs.projected_from:
        width = 3 * result.dims[-1]
        loops = Loops(3 * result.size // width, width, features)
        parts.insert(0, (Op.DENSE, loops, source[0].size, 3 * result.size, width * features))
    if cache := sum(tensor.size for tensor in whole.outputs[1:3] if tensor.shape):  # it returns the keys and values
        lines = result.dims[0] * attrs.kv_heads * 2
        parts.insert(0, (Op.CONCAT, Loops(lines, cache // lines, span=depth), cache, cache, 0))
    whole.dead, item_bytes = True, ITEM_BYTES[dtype]
    for index, (op, loops, reads, writes, weights) in enumerate(parts, 1 - len(parts)):  # the last one's is 0
        part = graph.add(whole.node, whole.place + index / 16, whole.times)
        part.inputs = source if index < -1 else (*source, scores)
        part.outputs = {0: whole.outputs, -2: (scores,)}.get(index, ())
        part.op, part.family, part.key = op, op.family, str(KernelKey(op, dtype, ""))
        part.size = (*loops, reads, writes, item_bytes, weights * item_bytes, 1, 0, 0, 0, 0, batch, 1)
