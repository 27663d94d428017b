"""What ncnn's converter and quantizer make of neighbouring layers. No blob has been split yet."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from edgemeter.formats.ncnn import ops
from edgemeter.formats.ncnn.param import Layer
from edgemeter.graph.ops import Op

_INT8_SCALES, _WRITES_INT8 = 8, 100  # a convolution's parameter, and what is added to it
_SWAP_OF_GROUPS = ops.PERMUTATIONS[4].index((2, 1, 3, 4))


def merged(layers: Sequence[Layer]) -> Iterator[Layer]:
    readers: defaultdict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        for name in layer.inputs:
            readers[name].append(layer)

    def after(layer: Layer | None, kind: str) -> Layer | None:
        """The only reader of its result, if that is of this type."""
        following = readers[layer.outputs[0]] if layer else []
        return following[0] if len(following) == 1 and following[0].type == kind else None

    absorbed: set[str] = set()
    for layer in (each for each in layers if each.name not in absorbed):
        product, swap, following = after(layer, "BinaryOp"), after(layer, "Permute"), readers[layer.outputs[0]]
        if product and _is_swish(layer, product):
            absorbed.add(product.name)
            yield layer._replace(type="Swish", outputs=product.outputs)
        elif swap and (joined := after(swap, "Reshape")) and _is_shuffle(layer, swap, joined):
            absorbed |= {swap.name, joined.name}
            yield layer._replace(type="ShuffleChannel", outputs=joined.outputs, params={0: layer.whole(2)})
        elif following and all(map(_is_int8_convolution, (layer, *following))):
            yield layer._replace(params=layer.params | {_INT8_SCALES: layer.whole(_INT8_SCALES) + _WRITES_INT8})
        else:
            yield layer


def _is_swish(gate: Layer, product: Layer) -> bool:
    is_product = ops.BINARY_OPS[product.whole(0)] == Op.MUL
    return gate.type == "Sigmoid" and is_product and {*product.inputs} == {*gate.inputs, *gate.outputs}


def _is_shuffle(parted: Layer, swap: Layer, joined: Layer) -> bool:
    """Its parameters are a width, a height, channels and, for the parts, a depth."""
    whole = {0: parted.whole(0), 1: parted.whole(1), 2: parted.whole(2) * parted.whole(11)}
    return parted.type == "Reshape" and swap.whole(0) == _SWAP_OF_GROUPS and joined.params == whole


def _is_int8_convolution(layer: Layer) -> bool:
    return layer.type in ("Convolution", "ConvolutionDepthWise") and _INT8_SCALES in layer.params
