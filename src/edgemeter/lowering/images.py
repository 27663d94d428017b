"""The layout that a converter gives a model's images."""

from msgspec.structs import replace

from edgemeter.graph.attrs import Image, Transpose
from edgemeter.graph.images import FOLLOWS_LAYOUT, images, layout_permutation, permuted, permuted_attrs, permuted_perm
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode


def propagate_layout(graph: KernelGraph, *, to_last: bool) -> None:
    """Mark the kernels whose images the converter keeps in the other layout, and drop the transpositions to it.

    A unary op has the same size in any layout.
    """
    flipped = images(graph.kernels, not to_last)
    for kernel in graph.kernels if flipped else ():
        if kernel.family == "transpose":
            perm = permuted_perm(kernel, flipped, to_last)
            if perm == tuple(range(len(perm))):
                graph.drop(kernel)
            elif kernel.inputs[0] in flipped or kernel.outputs[0] in flipped:
                kernel.attrs = Transpose(perm)
                kernel.order = layout_permutation(len(perm), to_last) if kernel.inputs[0] in flipped else None
        elif kernel.family != "unary" and kernel.op in FOLLOWS_LAYOUT and not isinstance(kernel.attrs, Image):  # noqa: SIM102
            if image := next((tensor for tensor in kernel.inputs if tensor in flipped), None):
                kernel.order = layout_permutation(len(image.dims), to_last)


def as_converted(kernel: KernelNode) -> KernelNode:
    """A copy of `kernel` with the shapes and axes that it has in the converted model, to size it by."""
    order = kernel.order or ()
    least_rank = 0 if kernel.family == "binary" else len(order)  # since a smaller operand is broadcast
    tensors = tuple(
        [
            replace(tensor, shape=permuted(tensor.shape or (), order))
            if least_rank <= len(tensor.shape or ()) <= len(order)
            else tensor
            for tensor in kernel.inputs + kernel.outputs
        ]
    )
    count = len(kernel.inputs)
    attrs = kernel.attrs and permuted_attrs(kernel.attrs, order)
    return replace(kernel, inputs=tensors[:count], outputs=tensors[count:], attrs=attrs)
