"""From a Graph to the kernels that a runtime will run. Training and prediction both come through here."""

from pkgutil import resolve_name

from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode, Rules
from edgemeter.lowering.partitions import partition
from edgemeter.lowering.passes import FUSION, LowerOptions, Pass
from edgemeter.lowering.rows import KernelKey, Size
from edgemeter.lowering.rules.table import with_converter
from edgemeter.lowering.rules.transformers import NEED_SHAPES
from edgemeter.lowering.sizing import size_kernels
from edgemeter.lowering.widening import widened

CALL = Node("(call)", Op.RUN, "(overhead)", (), ())
CALL_KEY = KernelKey.of(Op.RUN, "any")
_AS_IT_IS = LowerOptions()
# By its result's layout: what stands for the last kernel of the block before. No pattern matches it.
_EARLIER = {
    layout: KernelNode(CALL, Op.CUSTOM, "opaque", (), (), None, -1, dead=True, layout=layout)
    for layout in (None, "blocked", "last")
}


def lower(
    model: Graph, rules: Rules, passes: tuple[Pass, ...] = FUSION, options: LowerOptions = _AS_IT_IS
) -> KernelGraph:
    """Its kernels are in running order. The last one of a whole model is the cost of the call to the runtime."""
    if model.hides_shapes:
        rules -= NEED_SHAPES
    if options.converter:
        rules = with_converter(rules, options.converter.rules)
        model = resolve_name(options.converter.rewrite)(model) if options.converter.rewrite else model
    if "float16:as_float32" in rules:
        model = widened(model)
    graph = KernelGraph(model, rules, options.skip)
    graph.is_converted = bool(options.converter)
    if options.cut and options.cut.follows:
        graph.producer[model.inputs[0]] = _EARLIER[options.cut.layout]
    for run_pass in passes:
        run_pass(graph, options)
    size_kernels(graph)
    graph.sort()
    partition(graph)
    if not options.cut:
        size = call_size(len(graph.kernels), len(model.inputs), len(model.outputs))
        call = graph.add(CALL, float("inf"))
        call.key = CALL_KEY
        call.size = size
    return graph


def call_size(kernels: int, inputs: int, outputs: int) -> Size:
    """Of the call to the runtime: its rows are the kernels, and it reads and writes the model's ends."""
    return Size(rows=max(kernels, 1), reads=inputs, writes=outputs)
