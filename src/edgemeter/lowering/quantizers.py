"""What the runtimes' own quantizers do to a float model, done to its kernels' types and not to any weights."""

from functools import cache

from msgspec.structs import replace

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op, ops_named
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode

PRECISIONS = ("fp32", "fp16", "int8", "dynamic", "int4")

PRODUCTS = ops_named("dense matmul")
WEIGHTED = PRODUCTS | ops_named("conv depthwise_conv conv_transpose")


def is_quantized(model: Graph) -> bool:
    weights = (node.inputs[1] for node in model.walk() if node.op in WEIGHTED and len(node.inputs) > 1)
    return any("int" in weight.dtype and weight.constant for weight in weights) or any(
        node.op == Op.DEQUANTIZE and "int" in node.inputs[0].dtype for node in model.walk()
    )


def live_kernels(graph: KernelGraph) -> list[KernelNode]:
    graph.sort()
    return graph.kernels.copy()


def stored_as(tensor: Tensor, dtype: str) -> Tensor:
    return replace(tensor, dtype=dtype, constant=True, overridable=False)


def add_conversion(
    graph: KernelGraph, op: Op, source: Tensor, result: Tensor, beside: KernelNode, offset: float
) -> None:
    kernel = graph.add(Node(beside.node.name, op, f"({op})", (), (result,)), beside.place + offset, beside.times)
    graph.set_inputs(kernel, [source])
    graph.recast(kernel, op)


def constant_type(kernel: KernelNode, position: int, dtype: str) -> str:
    """The bias of an integer product has the type of its sums."""
    return "int32" if "int" in dtype and position == 2 and kernel.op in WEIGHTED else dtype


def with_weights(ops: frozenset[Op], graph: KernelGraph) -> list[KernelNode]:
    found = (each for each in live_kernels(graph) if each.op in ops and each.inputs[0].dtype == "float32")
    return [each for each in found if graph.is_static(each.inputs[1]) and len(each.inputs[1].dims) > 1]


def narrow_weights(ops: frozenset[Op], dtype: str, graph: KernelGraph) -> None:
    for kernel in with_weights(ops, graph):
        graph.set_inputs(kernel, [kernel.inputs[0], stored_as(kernel.inputs[1], dtype), *kernel.inputs[2:]])


def narrow_all(ops: frozenset[Op], dtype: str, graph: KernelGraph) -> None:
    """These ops compute in `dtype`. Tensors are converted where they pass between one of them and another op."""

    @cache
    def narrow(tensor: Tensor) -> Tensor:
        twin = replace(tensor, dtype=dtype)
        if tensor in graph.views:
            graph.views[twin] = narrow(graph.views[tensor])
        return twin

    def origin(tensor: Tensor) -> Tensor:
        return origin(graph.views[tensor]) if tensor in graph.views else tensor

    written = {tensor for tensor in graph.inputs if tensor.dtype == "float32"}  # in the narrow type
    converted: set[Tensor] = set()
    up, down = (Op.DEQUANTIZE, Op.QUANTIZE) if "int" in dtype else (Op.CAST, Op.CAST)
    for kernel in live_kernels(graph):
        is_narrow = kernel.op in ops
        inputs = list(kernel.inputs)
        for position, tensor in enumerate(kernel.inputs):
            if tensor.dtype != "float32":
                continue
            if graph.is_static(tensor):
                inputs[position] = stored_as(tensor, constant_type(kernel, position, dtype)) if is_narrow else tensor
                continue
            inputs[position] = narrow(tensor) if is_narrow else tensor
            if is_narrow != (origin(tensor) in written) and tensor not in converted:
                converted.add(tensor)
                op, source = (down, tensor) if is_narrow else (up, narrow(tensor))
                add_conversion(graph, op, source, inputs[position], kernel, -0.1)
        graph.set_inputs(kernel, inputs)
        if is_narrow:
            written.update(tensor for tensor in kernel.outputs if tensor.dtype == "float32")
            kernel.outputs = tuple(narrow(tensor) if tensor in written else tensor for tensor in kernel.outputs)
            graph.producer.update(dict.fromkeys(kernel.outputs, kernel))
    graph.inputs = [narrow(tensor) if tensor in written else tensor for tensor in graph.inputs]
    graph.outputs = {narrow(tensor) if origin(tensor) in written else tensor for tensor in graph.outputs}
