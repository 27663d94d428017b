"""The layout that a converter gives a model's images."""

from dataclasses import replace

from edgemeter.graph.images import follows_layout, images, layout_permutation, permuted, permuted_attrs, permuted_perm
from edgemeter.graph.model import Tensor
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode


def propagate_layout(plan: KernelGraph, *, to_last: bool) -> None:
    """Mark the steps whose images the converter keeps in the other layout, and drop the transpositions to it."""
    plan.steps = [each for step in plan.steps for each in (step.before, step) if each]
    live = [step for step in plan.steps if not step.dead]
    flipped = images(live, not to_last)
    for step in live if flipped else ():
        if step.op == "transpose":
            perm = permuted_perm(step, flipped, to_last)
            if perm == tuple(range(len(perm))):
                plan.drop(step)
            elif step.inputs[0] in flipped or step.outputs[0] in flipped:
                step.become("transpose", perm=perm)
                step.order = layout_permutation(len(perm), to_last) if step.inputs[0] in flipped else None
        elif follows_layout(step.op) and (image := next((t for t in step.inputs if t in flipped), None)):
            step.order = layout_permutation(len(image.dims), to_last)


def as_converted(step: KernelNode) -> KernelNode:
    """A copy of `step` with the shapes and axes that it has in the converted model, to size it by."""
    order = step.order or ()

    def turn(tensor: Tensor) -> Tensor:
        fits = len(tensor.dims) == len(order) or (step.family == "binary" and len(tensor.dims) < len(order))
        return replace(tensor, shape=permuted(tensor.dims, order)) if fits else tensor

    view = KernelNode(step.node, step.times)
    view.op, view.family, view.layout = step.op, step.family, step.layout
    view.inputs, view.outputs = tuple(map(turn, step.inputs)), tuple(map(turn, step.outputs))
    view.attrs = permuted_attrs(step.attrs, order)
    return view
