"""Where a runtime changes the memory layout of images, and the reordering that this costs.

"blocked" is channels in groups of one vector register, which ONNX Runtime uses for float convolutions.
"last" is channels last, which it uses for integer ones.
"""

from edgemeter.graph.model import Node, Tensor
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.rules.pairs import role

_ALIGNMENT = 4  # channel counts that the reordering kernels accept
_FOLLOW_LAST = frozenset(("concat", "pad", "resize", "global_average_pool", "split", "slice"))


class Layouts:
    def __init__(self, plan: KernelGraph, channel_axis: int) -> None:
        self.plan, self.axis = plan, channel_axis
        self.block = next((int(rule[6:]) for rule in plan.rules if rule.startswith("block:")), 0)
        self.active = bool(self.block) or "layout:integer_last" in plan.rules
        self.reorders: list[KernelNode] = []
        self._made: set[tuple[Tensor, str | None]] = set()

    def of(self, tensor: Tensor) -> str | None:
        producer = self.plan.producer.get(tensor)
        return producer.layout if producer else None

    def place(self, step: KernelNode) -> None:
        """Choose the step's layout, and reorder the inputs that are in another."""
        images = [t for t in step.inputs if t in self.plan.producer or t in self.plan.inputs]
        wanted = None
        if step.family == "conv" and step.op != "conv_transpose":
            wanted = self._conv(step)
        elif step.op == "transpose" and step.attrs["perm"] == (0, 2, 3, 1) and self.of(step.inputs[0]):
            self.plan.drop(step)  # the reordering writes either order
            if self.of(step.inputs[0]) == "blocked":
                self._reorder(step.inputs[0], "blocked", None, step)
            return
        elif images and len(images[0].dims) == 4:
            found = {self.of(tensor) for tensor in images if len(tensor.dims) == 4}
            if "last" in found and (step.family in ("unary", "binary", "pool") or step.op in _FOLLOW_LAST):
                wanted = step.layout = "last"
            elif self.block and self._stays_blocked(step, images, found == {"blocked"}):
                wanted = step.layout = "blocked"
        for tensor in images:
            if len(tensor.dims) > 2:
                self._reorder(tensor, self.of(tensor), wanted, step)

    def finish(self) -> None:
        for step in self.plan.steps:
            for tensor in step.outputs if step.layout and not step.dead else ():
                if tensor in self.plan.outputs:
                    self._reorder(tensor, step.layout, None, step)

    def _conv(self, step: KernelNode) -> str | None:
        """Sets the layout of the result, and returns the one that the input must have."""
        data, groups = step.inputs[0], step.attrs["groups"]
        if data.dtype != "float32":
            if "layout:integer_last" in self.plan.rules and step.outputs[0].dtype == data.dtype:
                step.layout = "last"
            return step.layout
        if not self.block or len(data.dims) != 4 or not all(map(self.plan.is_static, step.inputs[1:])):
            return None
        depth, count = data.dims[self.axis] // groups, step.outputs[0].dims[self.axis]
        if groups == 1:
            fits = depth < self.block or depth % _ALIGNMENT == 0
        elif depth == 1 and count == groups:
            fits = count % _ALIGNMENT == 0
        else:
            fits = depth % self.block == 0 and count // groups % self.block == 0
        if fits:
            step.layout = "blocked"
            if groups == 1 and depth < self.block:
                step.become(step.op, direct=True)  # few channels are read where they lie
                return None
        return step.layout

    def _stays_blocked(self, step: KernelNode, images: list[Tensor], all_blocked: bool) -> bool:
        what = role(self.plan, step)
        if step.op == "resize":
            whole = all(b % a == 0 for a, b in zip(step.inputs[0].dims, step.outputs[0].dims, strict=True) if a)
            mode = step.attrs["mode"]
            what = f"resize_{mode}" if whole and (mode != "nearest" or step.attrs["repeats"]) else "resize"
        if f"blocked:{what}" not in self.plan.rules or images[0].dtype != "float32":
            return False
        whole_blocks = all(len(tensor.dims) == 4 and tensor.dims[self.axis] % self.block == 0 for tensor in images)
        if step.family == "pool":
            return whole_blocks
        if not all_blocked:
            return False
        if step.op == "concat":
            return whole_blocks and step.attrs["axis"] % 4 == self.axis % 4
        if step.family == "reduce":
            return whole_blocks
        if what in ("batch_norm", "scale"):  # these run as 1x1 depthwise convolutions
            fixed, count = [t for t in step.inputs if t is not images[0]], images[0].dims[self.axis]
            if not all(self.plan.is_static(tensor) and tensor.size == count for tensor in fixed):
                return False
            self.plan.set_inputs(step, [images[0], fixed[0]])
            window = {"kernel": (1, 1), "strides": (1, 1), "dilations": (1, 1), "pads": (0, 0, 0, 0)}
            step.become("depthwise_conv", channels_last=self.axis == -1, groups=count, **window)
        return True

    def _reorder(self, tensor: Tensor, source: str | None, target: str | None, cause: KernelNode) -> None:
        if source == target or (tensor, target) in self._made:
            return
        self._made.add((tensor, target))
        producer = self.plan.producer.get(tensor)
        if target and producer and producer.op == "transpose" and producer.attrs["perm"] == (0, 3, 1, 2):  # noqa: SIM102
            if not producer.dead and self.plan.sole_consumer(tensor):
                self.plan.drop(producer)  # the reordering reads either order
                if target == "last":
                    return
        if "last" in (source, target) and tensor.dims[self.axis] in (1, tensor.size):
            return
        variant = f"to_{target}" if target else f"from_{source}"
        node = Node(
            cause.node.name, "reorder", "(reorder)", (tensor,), (tensor,), {"variant": variant, "axis": self.axis}
        )
        self.reorders.append(KernelNode(node, cause.times))
