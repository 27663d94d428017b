"""The paths through ExecuTorch's portable kernels, which are not those of a fast library."""

from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelNode
from edgemeter.lowering.rows import PORTABLE, KernelKey, Size


def portable_key(kernel: KernelNode, size: Size) -> KernelKey:
    """For a kernel that has a fast library's key. `size` is corrected where the loops differ."""
    key = kernel.key
    if kernel.op in (Op.BROADCAST, Op.TILE):  # it copies one line of its source at a time
        size.inner_length = (kernel.inputs[0].dims or (1,))[-1]
    return KernelKey.of(key.op, key.precision, "_".join(filter(None, (PORTABLE, _path(kernel)))))


def _path(kernel: KernelNode) -> str:
    others = kernel.inputs[1:]
    if kernel.family in ("reshape", "conv"):
        return ""
    if kernel.op == Op.GATHER and kernel.node.source_op == "index":  # only one flat list of indices copies whole runs
        return "" if [len(each.dims) for each in others] == [1] else "strided"
    if kernel.op == Op.POW and others and others[0].value is not None and others[0].size == 1:
        return "odd" if others[0].value % 2 == 1 else kernel.key.variant  # the sign of each element decides a branch
    if kernel.family == "reduce" and len(kernel.attrs.axes or ()) != 1:
        return f"{kernel.key.variant}_axes"
    return kernel.key.variant
