"""Splitting a model between an accelerator and the CPU, with a transfer kernel wherever a tensor crosses.

The rule `host:OP/PRECISION` says that the accelerator leaves such kernels to the CPU.
"""

from functools import lru_cache

from msgspec.structs import replace

from edgemeter.graph.dtypes import ITEM_BYTES
from edgemeter.graph.model import Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode, Rules
from edgemeter.lowering.rows import KernelKey, Size

HOST = "cpu"


def host_rule(key: KernelKey) -> str:
    return f"host:{key.op}/{key.precision}"


@lru_cache(256)
def splits_models(rules: Rules) -> bool:
    return any(rule.startswith("host:") for rule in rules)


def partition(graph: KernelGraph) -> None:
    """Of sized kernels, in running order. Moving the model's own inputs and outputs is part of the call."""
    if not splits_models(graph.rules):
        return
    writers: dict[Tensor, KernelNode] = {}
    copies: dict[Tensor, Tensor] = {}  # each on the other unit than its original

    def within_reach(tensor: Tensor, layout: str | None, reader: KernelNode) -> Tensor:
        stored = graph.stored(tensor, layout)
        writer = writers.get(stored)
        if writer is None or writer.unit == reader.unit:
            return tensor
        if stored not in copies:
            copies[stored] = _transfer(graph, stored, writer, reader)
        return copies[stored]

    for kernel in graph.kernels.copy():
        kernel.unit = HOST if host_rule(kernel.key) in graph.rules else None
        kernel.inputs = tuple(within_reach(tensor, kernel.input_layout, kernel) for tensor in kernel.inputs)
        kernel.residuals = tuple(within_reach(tensor, kernel.layout, kernel) for tensor in kernel.residuals)
        writers.update(dict.fromkeys(kernel.outputs, kernel))
    graph.sort()


def _transfer(graph: KernelGraph, tensor: Tensor, writer: KernelNode, reader: KernelNode) -> Tensor:
    copy = replace(tensor)
    node = Node(reader.node.name, Op.TRANSFER, "(transfer)", (tensor,), (copy,))
    kernel = graph.add(node, reader.place - 1e-3, reader.times)
    kernel.unit = reader.unit
    kernel.input_layout = writer.layout
    kernel.key = KernelKey.of(Op.TRANSFER, tensor.dtype, "to_host" if reader.unit else "from_host")
    kernel.size = Size(columns=tensor.size, reads=tensor.size, writes=tensor.size, operands=1, batch=graph.batch())
    kernel.size.item_bytes = ITEM_BYTES[tensor.dtype]
    return copy
