"""Where a runtime changes the memory layout of images, and the reordering that this costs.

"blocked" is channels in groups of one vector register, which ONNX Runtime uses for float convolutions.
"last" is channels last, which it uses for integer ones.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import lcm

from msgspec.structs import replace

from edgemeter.formats.catalog import FORMATS
from edgemeter.graph.attrs import Reorder, Window
from edgemeter.graph.model import Node, Tensor
from edgemeter.graph.ops import Op, ops_named
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode, Rules
from edgemeter.lowering.rules.pairs import role

_ALIGNMENT = 4  # channel counts that the reordering kernels accept
_FOLLOW_LAST = ops_named("concat pad resize global_average_pool split slice")
_PLAIN_CONVS = ops_named("conv depthwise_conv")


@lru_cache(256)
def _block(rules: Rules) -> int:
    return next((int(rule.removeprefix("block:")) for rule in rules if rule.startswith("block:")), 0)


def channel_period(rules: Rules) -> int:
    """From this count up, counts of channels that differ by a multiple of it take one layout. 0: all counts do."""
    return lcm(_block(rules), _ALIGNMENT)


class Layouts:
    def __init__(self, graph: KernelGraph, channels_last: bool) -> None:
        self.graph = graph
        self.axis = -1 if channels_last else 1
        self.block = _block(graph.rules)
        self._asked: set[tuple[Tensor, str | None]] = set()

    @staticmethod
    def under(graph: KernelGraph) -> "Layouts | None":
        """None where the runtime changes no layout."""
        if not _block(graph.rules) and "layout:integer_last" not in graph.rules:
            return None
        windows = (kernel.attrs for kernel in graph.kernels if kernel.family == "conv")
        own = FORMATS.builtin.get(graph.format)
        return Layouts(graph, next((window.channels_last for window in windows), bool(own and own.channels_last)))

    def placing(self, kernels: list[KernelNode], *, restores: bool) -> Iterator[KernelNode]:
        """Gives out each kernel to be fused, then places it: what an anchor can take depends on its layout.

        `restores` brings the outputs back to the model's own layout.
        """
        for kernel in kernels:
            yield kernel
            if not kernel.dead:
                self._place(kernel)
        for kernel in kernels if restores else ():
            for tensor in kernel.outputs if kernel.layout and not kernel.dead else ():
                if tensor in self.graph.outputs:
                    self._reorder(tensor, kernel.layout, None, kernel)

    def of(self, tensor: Tensor) -> str | None:
        producer = self.graph.producer.get(tensor)
        return producer.layout if producer else None

    def _place(self, kernel: KernelNode) -> None:
        """Choose the kernel's layout, and reorder the inputs that are in another."""
        images = [t for t in kernel.inputs if t in self.graph.producer or t in self.graph.inputs]
        wanted = None
        if kernel.op in _PLAIN_CONVS:
            wanted = self._conv(kernel)
        elif kernel.family == "transpose" and kernel.attrs.perm == (0, 2, 3, 1) and self.of(kernel.inputs[0]):
            self.graph.drop(kernel)  # the reordering writes either order
            if self.of(kernel.inputs[0]) == "blocked":
                self._reorder(kernel.inputs[0], "blocked", None, kernel, transposes=True)
            return
        elif images and len(images[0].dims) == 4:
            found = {self.of(tensor) for tensor in images if len(tensor.dims) == 4}
            if "last" in found and self._follows_last(kernel):
                wanted = kernel.layout = "last"
            elif self.block and self._stays_blocked(kernel, images, found == {"blocked"}):
                wanted = kernel.layout = "blocked"
        kernel.input_layout = wanted
        for tensor in images:
            if len(tensor.dims) > 2:
                self._reorder(tensor, self.of(tensor), wanted, kernel)

    def _follows_last(self, kernel: KernelNode) -> bool:
        if kernel.op in (Op.MEAN, Op.BATCH_NORM):
            return kernel.op is Op.MEAN and "layout:mean_last" in self.graph.rules
        return kernel.family in ("unary", "binary", "pool") or kernel.op in _FOLLOW_LAST

    def _conv(self, kernel: KernelNode) -> str | None:
        """Sets the layout of the result, and returns the one that the input must have."""
        data = kernel.inputs[0]
        groups = kernel.attrs.groups
        if data.dtype != "float32":
            if "layout:integer_last" in self.graph.rules and kernel.outputs[0].dtype == data.dtype:
                kernel.layout = "last"
            return kernel.layout
        if not self.block or len(data.dims) != 4 or not all(map(self.graph.is_static, kernel.inputs[1:])):
            return None
        depth = data.dims[self.axis] // groups
        count = kernel.outputs[0].dims[self.axis]
        if groups == 1:
            fits = depth < self.block or depth % _ALIGNMENT == 0
        elif depth == 1 and count == groups:
            fits = count % _ALIGNMENT == 0
        else:
            fits = depth % self.block == 0 and count // groups % self.block == 0
        if fits:
            kernel.layout = "blocked"
            if groups == 1 and depth < self.block:
                return None  # few channels are read where they lie
        return kernel.layout

    def _stays_blocked(self, kernel: KernelNode, images: list[Tensor], all_blocked: bool) -> bool:
        what = role(self.graph, kernel)
        if kernel.family == "resize":
            whole = all(b % a == 0 for a, b in zip(kernel.inputs[0].dims, kernel.outputs[0].dims, strict=True) if a)
            mode = kernel.attrs.mode
            what = f"resize_{mode}" if whole and (mode != "nearest" or kernel.attrs.repeats) else "resize"
        if f"blocked:{what}" not in self.graph.rules or images[0].dtype != "float32":
            return False
        whole_blocks = all(len(tensor.dims) == 4 and tensor.dims[self.axis] % self.block == 0 for tensor in images)
        if kernel.family == "pool":
            return whole_blocks
        if not all_blocked:
            return False
        if kernel.op == Op.CONCAT:
            return whole_blocks and kernel.attrs.axis % 4 == self.axis % 4
        if kernel.family == "reduce":
            return whole_blocks
        if what in ("batch_norm", "scale"):  # these run as 1x1 depthwise convolutions
            fixed = [t for t in kernel.inputs if t is not images[0]]
            count = images[0].dims[self.axis]
            if not all(self.graph.is_static(tensor) and tensor.size == count for tensor in fixed):
                return False
            self.graph.set_inputs(kernel, [images[0], fixed[0]])
            window = Window(self.axis == -1, (1, 1), (1, 1), (1, 1), (0, 0, 0, 0), count)
            self.graph.recast(kernel, Op.DEPTHWISE_CONV, window)
            kernel.order = None  # its window says where the channels are
        return True

    def _reorder(
        self, tensor: Tensor, source: str | None, target: str | None, cause: KernelNode, *, transposes: bool = False
    ) -> None:
        if source == target or (tensor, target) in self._asked:
            return
        self._asked.add((tensor, target))
        producer = self.graph.producer.get(tensor)
        if target and producer and producer.family == "transpose" and producer.attrs.perm == (0, 3, 1, 2):  # noqa: SIM102
            if not producer.dead and self.graph.uses[tensor] == 1:
                self.graph.drop(producer)  # the reordering reads either order
                transposes = True
                if target == "last":
                    return
        if "last" in (source, target) and tensor.dims[self.axis] in (1, tensor.size):
            return
        attrs = Reorder(f"to_{target}" if target else f"from_{source}", self.axis, transposes)
        copy = self.graph.copies[tensor, target] = replace(tensor)
        node = Node(cause.node.name, Op.REORDER, "(reorder)", (tensor,), (copy,), attrs)
        self.graph.add(node, (producer.place if producer else -1) + 0.25, cause.times).input_layout = source
