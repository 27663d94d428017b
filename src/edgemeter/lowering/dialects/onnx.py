"""Runtimes that read ONNX, whose images have their channels first."""

from msgspec.structs import replace

from edgemeter.graph.model import Quantization, Tensor
from edgemeter.graph.ops import Op, ops_named
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.passes import FUSION, Converter, Dialect, quantizer
from edgemeter.lowering.quantizers import (
    PRODUCTS,
    WEIGHTED,
    add_conversion,
    constant_type,
    live_kernels,
    narrow_all,
    stored_as,
    with_weights,
)
from edgemeter.lowering.rows import CLAMPS
from edgemeter.lowering.rules import chains, converters, qdq, transformers

_INT8 = WEIGHTED | ops_named(
    "add mul select sigmoid leaky_relu softmax global_average_pool concat split pad cumsum batch_norm instance_norm "
    "layer_norm"
)
# Their results are quantized only if their input is.
_PASSING = CLAMPS | ops_named("reshape transpose resize max_pool average_pool slice gather gather_elements")
_INT4_BLOCK = 32


def _to_fp16(graph: KernelGraph) -> None:
    if "float16:as_float32" not in graph.rules:
        narrow_all(frozenset(Op), "float16", graph)


def _to_dynamic(graph: KernelGraph) -> None:
    """Only matrix products, since its integer convolution is many times slower than the float one."""
    rounded: dict[Tensor, Tensor] = {}
    for kernel in with_weights(PRODUCTS, graph):
        data, weights = kernel.inputs[:2]
        if data not in rounded:
            rounded[data] = replace(data, dtype="uint8")
            add_conversion(graph, Op.DYNAMIC_QUANTIZE, data, rounded[data], kernel, -0.1)
        graph.set_inputs(kernel, [rounded[data], stored_as(weights, "int8")])
        kernel.attrs = replace(kernel.attrs, transposed=False)


def to_int4(graph: KernelGraph) -> None:
    for kernel in with_weights(PRODUCTS, graph):
        if kernel.node.source_op != "Gemm":
            data, weights = kernel.inputs[:2]
            scales = Tensor(f"{weights.name}/scales", (-(-weights.size // _INT4_BLOCK),), "float32", constant=True)
            graph.set_inputs(kernel, [data, stored_as(weights, "int4"), scales])


def _to_int8(graph: KernelGraph) -> None:
    """Float ops between quantize and dequantize nodes, which the runtime's rules then fuse where they can."""
    rounded: dict[Tensor, KernelNode] = {}  # with a kernel that reads or writes it
    for kernel in live_kernels(graph):
        data = kernel.inputs[0] if kernel.inputs else kernel.outputs[0]
        before = graph.producer.get(data) if graph.uses.get(data) == 1 else None
        is_folded = kernel.op in CLAMPS or (kernel.op == Op.BATCH_NORM and before and before.family == "conv")
        if before and is_folded and data in rounded:
            graph.merge(kernel, before, take_outputs=True)
            rounded[kernel.outputs[0]] = rounded.pop(data)
        elif kernel.op in _INT8 or (kernel.op in _PASSING and data in rounded):
            kernel.epilogue = ()
            inputs = list(kernel.inputs)
            for position, tensor in enumerate(kernel.inputs[: 1 if kernel.op in _PASSING else None]):
                if tensor.dtype == "float32" and graph.is_static(tensor):
                    dtype = constant_type(kernel, position, "int8" if kernel.op in WEIGHTED else "uint8")
                    inputs[position] = Tensor(tensor.name, tensor.shape, "float32")
                    add_conversion(graph, Op.DEQUANTIZE, stored_as(tensor, dtype), inputs[position], kernel, -0.1)
                elif tensor.dtype == "float32":
                    rounded.setdefault(tensor, kernel)
            graph.set_inputs(kernel, inputs)
            rounded.update((tensor, kernel) for tensor in kernel.outputs if tensor.dtype == "float32")
    for number, (tensor, reader) in enumerate(rounded.items()):
        own_scale = Quantization(1 + number / len(rounded))
        codes = replace(tensor, dtype="uint8", quantization=own_scale)
        exact = replace(tensor)
        writer = graph.producer.get(tensor)
        if writer:
            writer.outputs = tuple(exact if each is tensor else each for each in writer.outputs)
            graph.producer[exact] = writer
        graph.inputs = graph.inputs if writer else [exact if each is tensor else each for each in graph.inputs]
        beside, offset = (writer, 0.0) if writer else (reader, -0.5)
        add_conversion(graph, Op.QUANTIZE, exact, codes, beside, offset + 0.1)
        add_conversion(graph, Op.DEQUANTIZE, codes, tensor, beside, offset + 0.2)
    graph.sort()


_OWN_PROBES = """
fold:dequantize drop:identity drop:duplicates layout:integer_last layout:mean_last float16:as_float32
integer_matmul+rescale matmul_unsigned silu hard_sigmoid erf softplus reciprocal instance_norm reduce_norm dot
grouped_sequence skip_norm flat_batch_norm masked_scores scatter gather_elements
"""
_OWN_RULES = (rule.name for module in (qdq, chains, transformers) for rule in module.RULES)

ONNX = Dialect(
    passes=(
        quantizer({"int8": _to_int8}),
        *FUSION,
        quantizer({"fp16": _to_fp16, "dynamic": _to_dynamic, "int4": to_int4}),
    ),
    converter=Converter(converters.TO_ONNX, channels_last=False),
    own_probes=frozenset((*_OWN_PROBES.split(), *_OWN_RULES)),
    kernel_names={
        **{op: op.title() for op in ("add", "mul", "cast", "reshape", "slice", "transpose")},
        "dequantize": "DequantizeLinear",
        "reorder": "Reorder",  # how the names of all such kernels begin
        "from_blocked": "ReorderOutput",
    },
)
