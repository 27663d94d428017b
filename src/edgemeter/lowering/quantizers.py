"""What each runtime's own quantizer does to a float model, done to its kernels' types and not to any weights."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from edgemeter.graph.model import Graph, Node, Quantization, Tensor
from edgemeter.graph.ops import Op, ops_named
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.rows import CLAMPS

PRECISIONS = ("fp32", "fp16", "int8", "dynamic", "int4")

_PRODUCTS = ops_named("dense matmul")
_WEIGHTED = _PRODUCTS | ops_named("conv depthwise_conv conv_transpose")
_LITERT_INT8 = _WEIGHTED | ops_named(
    "add sub mul div maximum squared_difference select equal not_equal relu relu6 sigmoid tanh gelu hard_swish rsqrt "
    "sqrt softmax mean sum reduce_min average_pool max_pool resize reshape transpose concat split slice pad pack "
    "unpack broadcast gather gather_nd update_slice space_to_depth"
)
_ONNX_INT8 = _WEIGHTED | ops_named(
    "add mul select sigmoid leaky_relu softmax global_average_pool concat split pad cumsum batch_norm instance_norm "
    "layer_norm"
)
# Their results are quantized only if their input is.
_ONNX_PASSING = CLAMPS | ops_named("reshape transpose resize max_pool average_pool slice gather gather_elements")
_INT4_BLOCK = 32


def is_quantized(model: Graph) -> bool:
    weights = (node.inputs[1] for node in model.walk() if node.op in _WEIGHTED and len(node.inputs) > 1)
    return any("int" in each.dtype and each.constant for each in weights) or any(
        node.op == Op.DEQUANTIZE and "int" in node.inputs[0].dtype for node in model.walk()
    )


def _live(graph: KernelGraph) -> list[KernelNode]:
    graph.sort()
    return graph.kernels.copy()


def _stored(tensor: Tensor, dtype: str) -> Tensor:
    return replace(tensor, dtype=dtype, constant=True, overridable=False)


def _convert(graph: KernelGraph, op: Op, source: Tensor, result: Tensor, beside: KernelNode, offset: float) -> None:
    kernel = graph.add(Node(beside.node.name, op, f"({op})", (), (result,)), beside.place + offset, beside.times)
    graph.set_inputs(kernel, [source])
    graph.recast(kernel, op)


def _constant_type(kernel: KernelNode, position: int, dtype: str) -> str:
    """The bias of an integer product has the type of its sums."""
    return "int32" if "int" in dtype and position == 2 and kernel.op in _WEIGHTED else dtype


def _with_weights(ops: frozenset[Op], graph: KernelGraph) -> list[KernelNode]:
    found = (each for each in _live(graph) if each.op in ops and each.inputs[0].dtype == "float32")
    return [each for each in found if graph.is_static(each.inputs[1]) and len(each.inputs[1].dims) > 1]


def _narrow_weights(ops: frozenset[Op], dtype: str, graph: KernelGraph) -> None:
    for kernel in _with_weights(ops, graph):
        graph.set_inputs(kernel, [kernel.inputs[0], _stored(kernel.inputs[1], dtype), *kernel.inputs[2:]])


def _narrow_all(ops: frozenset[Op], dtype: str, graph: KernelGraph) -> None:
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
    for kernel in _live(graph):
        is_narrow, inputs = kernel.op in ops, list(kernel.inputs)
        for position, tensor in enumerate(kernel.inputs):
            if tensor.dtype != "float32":
                continue
            if graph.is_static(tensor):
                inputs[position] = _stored(tensor, _constant_type(kernel, position, dtype)) if is_narrow else tensor
                continue
            inputs[position] = narrow(tensor) if is_narrow else tensor
            if is_narrow != (origin(tensor) in written) and tensor not in converted:
                converted.add(tensor)
                op, source = (down, tensor) if is_narrow else (up, narrow(tensor))
                _convert(graph, op, source, inputs[position], kernel, -0.1)
        graph.set_inputs(kernel, inputs)
        if is_narrow:
            written.update(tensor for tensor in kernel.outputs if tensor.dtype == "float32")
            kernel.outputs = tuple(narrow(tensor) if tensor in written else tensor for tensor in kernel.outputs)
            graph.producer.update(dict.fromkeys(kernel.outputs, kernel))
    graph.inputs = [narrow(tensor) if tensor in written else tensor for tensor in graph.inputs]
    graph.outputs = {narrow(tensor) if origin(tensor) in written else tensor for tensor in graph.outputs}


def _onnx_fp16(graph: KernelGraph) -> None:
    if "float16:as_float32" not in graph.rules:
        _narrow_all(frozenset(Op), "float16", graph)


def _onnx_dynamic(graph: KernelGraph) -> None:
    """Only matrix products, since its integer convolution is many times slower than the float one."""
    rounded: dict[Tensor, Tensor] = {}
    for kernel in _with_weights(_PRODUCTS, graph):
        data, weights = kernel.inputs[:2]
        if data not in rounded:
            rounded[data] = replace(data, dtype="uint8")
            _convert(graph, Op.DYNAMIC_QUANTIZE, data, rounded[data], kernel, -0.1)
        graph.set_inputs(kernel, [rounded[data], _stored(weights, "int8")])
        kernel.attrs = replace(kernel.attrs, transposed=False)


def _onnx_int4(graph: KernelGraph) -> None:
    for kernel in _with_weights(_PRODUCTS, graph):
        if kernel.node.source_op != "Gemm":
            data, weights = kernel.inputs[:2]
            scales = Tensor(f"{weights.name}/scales", (-(-weights.size // _INT4_BLOCK),), "float32", constant=True)
            graph.set_inputs(kernel, [data, _stored(weights, "int4"), scales])


def _onnx_int8(graph: KernelGraph) -> None:
    """Float ops between quantize and dequantize nodes, which the runtime's rules then fuse where they can."""
    rounded: dict[Tensor, KernelNode] = {}  # with a kernel that reads or writes it
    for kernel in _live(graph):
        data = kernel.inputs[0] if kernel.inputs else kernel.outputs[0]
        before = graph.producer.get(data) if graph.uses.get(data) == 1 else None
        is_folded = kernel.op in CLAMPS or (kernel.op == Op.BATCH_NORM and before and before.family == "conv")
        if before and is_folded and data in rounded:
            graph.merge(kernel, before, take_outputs=True)
            rounded[kernel.outputs[0]] = rounded.pop(data)
        elif kernel.op in _ONNX_INT8 or (kernel.op in _ONNX_PASSING and data in rounded):
            kernel.epilogue, inputs = (), list(kernel.inputs)
            for position, tensor in enumerate(kernel.inputs[: 1 if kernel.op in _ONNX_PASSING else None]):
                if tensor.dtype == "float32" and graph.is_static(tensor):
                    dtype = _constant_type(kernel, position, "int8" if kernel.op in _WEIGHTED else "uint8")
                    inputs[position] = Tensor(tensor.name, tensor.shape, "float32")
                    _convert(graph, Op.DEQUANTIZE, _stored(tensor, dtype), inputs[position], kernel, -0.1)
                elif tensor.dtype == "float32":
                    rounded.setdefault(tensor, kernel)
            graph.set_inputs(kernel, inputs)
            rounded.update((tensor, kernel) for tensor in kernel.outputs if tensor.dtype == "float32")
    for number, (tensor, reader) in enumerate(rounded.items()):
        own_scale = Quantization(1 + number / len(rounded))
        codes = replace(tensor, dtype="uint8", quantization=own_scale)
        exact, writer = replace(tensor), graph.producer.get(tensor)
        if writer:
            writer.outputs = tuple(exact if each is tensor else each for each in writer.outputs)
            graph.producer[exact] = writer
        graph.inputs = graph.inputs if writer else [exact if each is tensor else each for each in graph.inputs]
        beside, offset = (writer, 0.0) if writer else (reader, -0.5)
        _convert(graph, Op.QUANTIZE, exact, codes, beside, offset + 0.1)
        _convert(graph, Op.DEQUANTIZE, codes, tensor, beside, offset + 0.2)
    graph.sort()


class Quantizer(NamedTuple):
    rewrite: Callable[[KernelGraph], None]
    when: Literal["before fusion", "after fusion"] = "after fusion"


# By precision. LiteRT widens float16 weights at load.
OF_LITERT = {
    "int8": Quantizer(partial(_narrow_all, _LITERT_INT8, "int8")),
    "int16": Quantizer(partial(_narrow_all, _LITERT_INT8, "int16")),  # for published tables
    "dynamic": Quantizer(partial(_narrow_weights, _WEIGHTED, "int8")),
    "int4": Quantizer(partial(_narrow_weights, ops_named("dense conv"), "int4")),
}
OF_ONNX_RUNTIME = {
    "fp16": Quantizer(_onnx_fp16),
    "int8": Quantizer(_onnx_int8, "before fusion"),
    "dynamic": Quantizer(_onnx_dynamic),
    "int4": Quantizer(_onnx_int4),
}
# ncnn rounds the input inside each layer that has integer weights, and chooses float16 by itself.
OF_NCNN = {"int8": OF_LITERT["dynamic"], "dynamic": OF_LITERT["dynamic"], "fp16": Quantizer(lambda _: None)}
