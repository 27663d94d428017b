"""ExecuTorch, whose XNNPACK delegate runs the ops that it has, and leaves the rest to the portable kernels."""

from collections import Counter
from functools import partial

from edgemeter.formats.executorch import VIEW
from edgemeter.graph.ops import ops_named
from edgemeter.lowering.kernel_graph import KernelGraph
from edgemeter.lowering.passes import (
    Converter,
    Dialect,
    LowerOptions,
    fuse_epilogues,
    fuse_prologues,
    fuse_qdq,
    quantizer,
)
from edgemeter.lowering.quantizers import WEIGHTED, narrow_all, narrow_weights
from edgemeter.records.errors import some

_INT8 = WEIGHTED | ops_named("add mul concat max_pool global_average_pool mean reshape transpose")
_QUANTIZERS = {
    "int8": partial(narrow_all, _INT8, "int8"),
    "dynamic": partial(narrow_weights, ops_named("dense conv"), "int8"),
    "int4": partial(narrow_weights, ops_named("dense"), "int4"),
}
_FUSED_BETWEEN_CONVERSIONS = (
    "conv conv_transpose matmul dense add sub mul concat max_pool global_average_pool reshape transpose"
)
_EXPORTERS_RULES = frozenset(("fold:dequantize", *(f"qdq:{op}" for op in _FUSED_BETWEEN_CONVERSIONS.split())))
_PORTABLE_PROBES = """
reshape slice fill transpose concat broadcast equal select reduce_any logical_not bitwise elementwise index layer reduce
group_norm attention_network norm_network
"""
_PROBES_OF_ONNX = "silu hard_sigmoid erf reciprocal grouped_sequence skip_norm flat_batch_norm masked_scores"
_PROBES_OF_TFLITE = "rsqrt square pack unpack reverse"


def _mark_portable(graph: KernelGraph, options: LowerOptions) -> None:
    """The delegate's global pool is one kernel, however the model spelled it."""
    for kernel in (each for each in graph.kernels if not each.dead):
        kernel.from_qdq = False
        if kernel.node.source_op == VIEW:
            graph.drop(kernel)
        elif kernel.node.backend is None:
            kernel.is_portable = True
        elif kernel.op == "global_average_pool":
            graph.recast(kernel, kernel.op.fallback or kernel.op, kernel.attrs)
    left = Counter(kernel.op.value for kernel in graph.kernels if kernel.is_portable and kernel.family != "reshape")
    if left and options.converter:
        listed = some([f"{count} {name}" for name, count in left.most_common()], 8)
        graph.notes.append(f"XNNPACK would leave {listed} to ExecuTorch's portable kernels, which can be much slower")


EXECUTORCH = Dialect(
    passes=(fuse_qdq, fuse_prologues, fuse_epilogues, _mark_portable, quantizer(_QUANTIZERS)),
    converter=Converter(_EXPORTERS_RULES, False, "edgemeter.formats.executorch.exporting:as_exported"),
    own_probes=frozenset(
        (
            *(f"portable_{name}" for name in _PORTABLE_PROBES.split()),
            *_PROBES_OF_ONNX.split(),
            *_PROBES_OF_TFLITE.split(),
        )
    ),
)
