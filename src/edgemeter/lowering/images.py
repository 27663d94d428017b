"""The layout that a converter gives a model's images."""

from msgspec.structs import replace

from edgemeter.graph.attrs import Image, Transpose
from edgemeter.graph.images import FOLLOWS_LAYOUT, images, layout_permutation, permuted, permuted_attrs, permuted_perm
from edgemeter.graph.model import Tensor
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

    def permute(tensor: Tensor) -> Tensor:
        shape = tensor.shape or ()
        fits = len(shape) == len(order) or (kernel.family == "binary" and len(shape) < len(order))
        return replace(tensor, shape=permuted(shape, order)) if fits else tensor

    inputs, outputs = tuple(map(permute, kernel.inputs)), tuple(map(permute, kernel.outputs))
    return replace(kernel, inputs=inputs, outputs=outputs, attrs=permuted_attrs(kernel.attrs, order))
