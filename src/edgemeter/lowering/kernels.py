"""From a Graph to the kernels that a runtime will run. Training and prediction both come through here."""

from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.lowering.images import propagate_layout
from edgemeter.lowering.kernel_graph import KernelGraph, Rules
from edgemeter.lowering.layout import Layouts
from edgemeter.lowering.quantizers import Quantizer
from edgemeter.lowering.rows import set_rows
from edgemeter.lowering.rules.qdq import stays_signed
from edgemeter.lowering.rules.table import apply, with_converter
from edgemeter.lowering.rules.transformers import NEED_SHAPES
from edgemeter.lowering.widening import widened

_CALL = Node("(call)", Op.RUN, "(overhead)", (), ())


def lower(
    model: Graph,
    rules: Rules,
    skip: frozenset[str] = frozenset(),
    convert_to: str | None = None,
    quantizer: Quantizer | None = None,
) -> KernelGraph:
    """Its kernels are in running order, and the last one is the cost of the call to the runtime.

    `convert_to` names the format that the model passes through on its way to the runtime.
    """
    if model.hides_shapes:
        rules -= NEED_SHAPES
    if "float16:as_float32" in rules:
        model = widened(model)
    graph = KernelGraph(model, with_converter(rules, convert_to), skip)
    if quantizer and quantizer.when == "before fusion":
        quantizer.rewrite(graph)
    if "qdq:conv" in graph.rules and Op.DEQUANTIZE in graph.ops:
        graph.signed = stays_signed(graph)
        apply(graph, "qdq", graph.kernels)
    apply(graph, "chain", reversed(graph.kernels))  # so that a long chain is found before one inside it
    if convert_to:
        apply(graph, "convert", graph.kernels.copy())
        graph.sort()
        propagate_layout(graph, to_last=convert_to != "onnx")
    apply(graph, "simplify", graph.kernels)
    apply(graph, "prologue", graph.kernels)
    if layouts := Layouts.under(graph, model.format):
        apply(graph, "epilogue", layouts.placing(graph.kernels.copy()))
    else:
        apply(graph, "epilogue", graph.kernels)
    if quantizer and quantizer.when == "after fusion":
        quantizer.rewrite(graph)
    set_rows(graph)
    graph.sort()
    call = graph.add(_CALL, float("inf"))
    rows = max(len(graph.kernels) - 1, 1)
    call.key, call.size = "run/any/", (rows, *(1,) * 9, 0, len(model.inputs), len(model.outputs), *(0,) * 7, 1, 1)
    return graph
