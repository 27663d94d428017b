"""From a Graph to the kernels that a runtime will run. Training and prediction both come through here."""

from dataclasses import dataclass
from typing import NamedTuple

from edgemeter.graph.model import ITEM_BYTES, Graph, Node
from edgemeter.lowering.images import as_converted, propagate_layout
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode, Rules
from edgemeter.lowering.layout import Layouts
from edgemeter.lowering.rules.converters import CONVERTERS
from edgemeter.lowering.rules.qdq import stays_signed
from edgemeter.lowering.rules.table import apply, apply_all, index_of
from edgemeter.lowering.sizes import SIZERS, Loops

# A kernel's `size` holds these, in this order. Journals store them by name.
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
)
WEIGHT_BYTES = SIZE_FIELDS.index("weight_bytes")
_CLAMPS = frozenset(("relu", "relu6", "clip"))
_WEIGHTED = frozenset(("conv", "matmul", "recurrent"))
_SAMPLES_INPUT = frozenset(("gather", "gather_nd", "gather_elements", "slice", "shape"))
_NAMED_BY_RESULT = frozenset(("select", "quantize", "fill", "range", "one_hot", "scatter", "layer_norm"))


class Kernel(NamedTuple):
    kind: str  # op/precision/variant: one cost model each
    size: tuple[float, ...]
    times: int
    node: Node
    merged: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Lowered:
    """Each op of the Graph is in exactly one of these: a kernel, merged into one, free or unpriced."""

    kernels: list[Kernel]
    free: list[Node]
    unpriced: list[tuple[Node, int]]
    notes: list[str]


def lower(graph: Graph, rules: Rules, skip: frozenset[str] = frozenset(), convert_to: str | None = None) -> Lowered:
    """`convert_to` names the format that the model passes through on its way to the runtime."""
    plan = KernelGraph(graph, rules | CONVERTERS[convert_to] if convert_to else rules, skip)
    if "qdq:conv" in plan.rules and any(step.op == "dequantize" for step in plan.steps):
        plan.signed = stays_signed(plan)
        apply_all(plan, "qdq", plan.steps)
    apply_all(plan, "chain", reversed(plan.steps))  # so that a long chain is found before one inside it
    apply_all(plan, "convert", plan.steps)
    if convert_to:
        propagate_layout(plan, to_last=convert_to == "tflite")
    apply_all(plan, "prologue", plan.steps)
    last = next((step.attrs["channels_last"] for step in plan.steps if step.family == "conv"), graph.format == "tflite")
    layouts, epilogues = Layouts(plan, -1 if last else 1), index_of(plan.rules, "epilogue")
    for step in plan.steps:  # what an anchor can take depends on the layout that it was given
        if step.op in epilogues and not step.dead:
            apply(plan, epilogues, step)
        if layouts.active and not step.dead:
            layouts.place(step)
    layouts.finish()
    kernels = []
    for step in plan.steps + layouts.reorders:
        if step.dead:
            continue
        if step.outputs and 0 in step.outputs[0].dims and not any(tensor.size for tensor in step.outputs):
            plan.free += (step.node, *step.merged)
        elif step.family == "attention":
            kernels += _attention(step)
        else:
            kernels.append(_kernel(plan, step))
    size = call_size(len(kernels), len(graph.inputs), len(graph.outputs))
    kernels.append(Kernel("run/any/", size, 1, Node("(call)", "run", "(overhead)", (), ()), ()))
    return Lowered(kernels, plan.free, plan.unpriced, plan.notes)


def _kernel(plan: KernelGraph, step: KernelNode) -> Kernel:
    step.outputs = step.outputs or step.inputs[-1:]  # assigning a variable writes what it reads
    permuted = step.order and "channels_last" not in step.attrs
    variant, loops = SIZERS[step.family](plan, as_converted(step) if permuted else step)
    loops = loops if min(loops[:9]) > 0 else Loops._make([*(max(n, 1) for n in loops[:9]), *loops[9:]])
    op, data, result = step.op, (step.inputs or step.outputs)[0], step.outputs[0]
    precision = result.dtype if op in _NAMED_BY_RESULT else data.dtype
    reads = weight_bytes = operands = 0.0
    for tensor in step.inputs:
        if tensor.constant or tensor in plan.static:
            weight_bytes += tensor.size * ITEM_BYTES[tensor.dtype]
        else:
            reads += tensor.size
            operands += 1
    writes = result.size if len(step.outputs) == 1 else sum(tensor.size for tensor in step.outputs)
    if step.family in _WEIGHTED:
        weights = step.inputs[1]
        if ITEM_BYTES[weights.dtype] < 1 or "packed" in step.attrs:
            precision = "int4"
        elif "int" in weights.dtype and not ("int" in precision and result.dtype == precision):
            precision = "dynamic"
        if step.family == "matmul":
            op = "dense" if plan.is_static(weights) else "matmul"
        elif op == "conv" and variant.removeprefix("blocked_").startswith(("taps", "wide")):
            op = "depthwise_conv"
        elif op == "depthwise_conv" and variant.endswith("pointwise"):
            op = "conv"
    elif op in _SAMPLES_INPUT:
        reads, weight_bytes = writes, 0
    if precision == "int8" and "qdq" in step.attrs:
        precision = "qdq"
    epilogue = step.epilogue
    clamp = int(not _CLAMPS.isdisjoint(epilogue))
    residual = int("residual" in epilogue)
    reuses = int(data in plan.producer and plan.sole_consumer(data) is not None)
    rest = (
        reads,
        writes,
        ITEM_BYTES[data.dtype],
        weight_bytes,
        operands,
        reuses,
        clamp + (clamp and variant.startswith("blocked") and "relu" not in epilogue),  # those kernels hold only a ReLU
        int(len(epilogue) > clamp + residual),
        residual,
    )
    return Kernel(f"{op}/{precision}/{variant}", loops + rest, step.times, step.node, step.merged)


def _attention(step: KernelNode) -> list[Kernel]:
    """A fused attention op does the work of its parts."""
    attrs, result = step.attrs, step.outputs[0]
    heads, queries, keys = result.dims[0] * attrs["heads"], attrs["queries"], attrs["keys"]
    depth, key_depth = (max(size // (heads * queries), 1) for size in (result.size, attrs["query_size"]))
    scores = heads * queries * keys
    shared = keys * attrs["kv_heads"] / (queries * attrs["heads"])  # keys and values, the cache included, per query
    parts = [
        ("matmul", Loops(queries, keys, key_depth, heads), (1 + shared) * attrs["query_size"], scores, 0),
        ("softmax", Loops(heads * queries, keys), scores, scores, 0),
        ("matmul", Loops(queries, depth, keys, heads), scores + shared * result.size, result.size, 0),
    ]
    if source := attrs["projected_from"]:
        width = result.dims[-1]
        loops = Loops(result.size // width, 3 * width, source)
        parts.append(("dense", loops, step.inputs[0].size, 3 * result.size, 12 * width * source))
    return [
        Kernel(f"{op}/float32/", (*loops, reads, writes, 4, weights, 1, 0, 0, 0, 0), step.times, step.node, ())
        for op, loops, reads, writes, weights in parts
    ]


def call_size(kernels: int, inputs: int, outputs: int) -> tuple[float, ...]:
    """Of the call to the runtime itself."""
    return (*Loops(max(kernels, 1), 1), inputs, outputs, 0, 0, 0, 0, 0, 0, 0)
