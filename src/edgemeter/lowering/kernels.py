"""From a Graph to the kernels that a runtime will run. Training and prediction both come through here."""

from typing import NamedTuple

from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.lowering.dialects import Dialect
from edgemeter.lowering.images import propagate_layout
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode, Rules
from edgemeter.lowering.layout import Layouts
from edgemeter.lowering.quantizers import Quantizer
from edgemeter.lowering.rows import set_rows
from edgemeter.lowering.rules.qdq import stays_signed
from edgemeter.lowering.rules.table import apply, with_converter
from edgemeter.lowering.rules.transformers import NEED_SHAPES
from edgemeter.lowering.widening import widened

CALL = Node("(call)", Op.RUN, "(overhead)", (), ())
CALL_KEY = "run/any/"
_CALL_LOOPS = (*(1,) * 9, 0)
_CALL_REST = (*(0,) * 7, 1, 1)
# By its result's layout: what stands for the last kernel of the block before. No pattern matches it.
_EARLIER = {
    layout: KernelNode(CALL, Op.CUSTOM, "opaque", (), (), None, -1, dead=True, layout=layout)
    for layout in (None, "blocked", "last")
}


class Cut(NamedTuple):
    """Where a block lies in its model. It has one input and one output, and no kernel for the call."""

    follows: bool = False  # another block makes its input
    layout: str | None = None  # of that input
    continues: bool = False  # another block reads its output


WHOLE_MODEL = Cut()


def lower(
    model: Graph,
    rules: Rules,
    skip: frozenset[str] = frozenset(),
    convert_to: Dialect | None = None,
    quantizer: Quantizer | None = None,
    cut: Cut = WHOLE_MODEL,
) -> KernelGraph:
    """Its kernels are in running order, and the last one is the cost of the call to the runtime.

    `convert_to` is given if the model passes through a converter on its way to the runtime.
    """
    if model.hides_shapes:
        rules -= NEED_SHAPES
    if "float16:as_float32" in rules:
        model = widened(model)
    graph = KernelGraph(model, with_converter(rules, convert_to.converter) if convert_to else rules, skip)
    if cut.follows:
        graph.producer[model.inputs[0]] = _EARLIER[cut.layout]
    if quantizer and quantizer.when == "before fusion":
        quantizer.rewrite(graph)
    if "qdq:conv" in graph.rules and Op.DEQUANTIZE in graph.ops:
        graph.signed = stays_signed(graph)
        apply(graph, "qdq", graph.kernels)
    apply(graph, "chain", reversed(graph.kernels))  # so that a long chain is found before one inside it
    if convert_to:
        apply(graph, "convert", graph.kernels.copy())
        graph.sort()
        propagate_layout(graph, to_last=convert_to.channels_last)
    apply(graph, "simplify", graph.kernels)
    apply(graph, "prologue", graph.kernels)
    if layouts := Layouts.under(graph, model.format):
        apply(graph, "epilogue", layouts.placing(graph.kernels.copy(), restores=not cut.continues))
    else:
        apply(graph, "epilogue", graph.kernels)
    if quantizer and quantizer.when == "after fusion":
        quantizer.rewrite(graph)
    set_rows(graph)
    graph.sort()
    if cut is WHOLE_MODEL:
        size = call_size(len(graph.kernels), len(model.inputs), len(model.outputs))
        call = graph.add(CALL, float("inf"))
        call.key = CALL_KEY
        call.size = size
    return graph


def call_size(kernels: int, inputs: int, outputs: int) -> tuple[float, ...]:
    """Of the call to the runtime: its rows are the kernels, and it reads and writes the model's ends."""
    return max(kernels, 1), *_CALL_LOOPS, inputs, outputs, *_CALL_REST
