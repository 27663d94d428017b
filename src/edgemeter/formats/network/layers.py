"""A described network as a list of layers, its cuts into blocks, and the Graph of any run of them."""

from collections.abc import Hashable
from itertools import chain

import msgspec

from edgemeter.graph.attrs import Attrs
from edgemeter.graph.model import Graph, Node, Shape, Tensor, unread_results
from edgemeter.graph.ops import Op

FORMAT = "nn-meter-ir"  # which also has no weights, and is converted before it runs
INPUT = "Placeholder"
ACTIVATIONS = ("relu", "relu6", "sigmoid", "tanh", "hard_swish", "hard_sigmoid", "silu")
# Layers are named as in nn-Meter's IR.
OPS = {
    "Conv2D": Op.CONV,
    "DepthwiseConv2dNative": Op.DEPTHWISE_CONV,
    "MatMul": Op.DENSE,
    "MaxPool": Op.MAX_POOL,
    "AvgPool": Op.AVERAGE_POOL,
    "Mean": Op.MEAN,
    "ConcatV2": Op.CONCAT,
    **{name.title().replace("_", ""): Op(name) for name in ("add", "mul", "reshape", "softmax", *ACTIVATIONS)},
}


class Layer(msgspec.Struct, frozen=True, eq=False, gc=False):
    """It holds no place of its own, so every network that has such a layer on such inputs shares the one object."""

    kind: str
    shape: Shape  # of its result
    sources: tuple[int, ...]  # for each input, how many layers earlier it was made
    structure: Hashable  # all but its sizes, of which this says only whether each is 1
    attrs: Attrs | None = None
    weights: Shape | None = None
    activation: Op | None = None
    entering: Shape | None = None  # for a convolution of the layer just before it: that one's shape


# Networks are cut into blocks wherever one tensor is alive and a convolution reads it. No runtime fuses across that.
Block = tuple[Layer, ...]


class Layers(msgspec.Struct, frozen=True, gc=False):
    """A network, as it was when it was handed over."""

    name: str
    blocks: tuple[Block, ...]

    def graph(self) -> Graph:
        """Of a block that has no input layer, the input is the tensor that its first convolution reads."""
        entering = self.blocks[0][0].entering
        inputs = [Tensor(INPUT, entering, "float32")] if entering else []
        tensors = inputs.copy()
        nodes = []
        for index, layer in enumerate(chain.from_iterable(self.blocks)):
            name = f"{layer.kind}_{index}"
            result = Tensor(name, layer.shape, "float32")
            operands = [tensors[-back] for back in layer.sources]
            tensors.append(result)
            if layer.weights:
                operands.append(Tensor("weights", layer.weights, "float32", True))
            if operands:
                op = OPS[layer.kind]
                nodes.append(Node(name, op, layer.kind, tuple(operands), (result,), layer.attrs, layer.activation))
            else:
                inputs.append(result)
        return Graph(self.name, FORMAT, nodes, inputs, unread_results(nodes))
