"""What repairs need of a format: a float model's weights, the values that flow through it, and a way to edit it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.prepare.checking import Array, Sample

Key = tuple[int | None, str]  # names a tensor in every reading of a model
Disturbed = Callable[[Sample, Mapping[Key, Array]], Sample]  # runs a model, with these arrays added to those tensors


def key_of(tensor: Tensor) -> Key:
    return tensor.slot, tensor.name


def factor_key(readers: Sequence[Node]) -> Key:
    """Of what the new op in front of these writes. Its place is not known yet."""
    result = readers[0].outputs[0]
    return None, f"{result.name}/balanced{result.slot or ''}"


class Edits(NamedTuple):
    weights: Mapping[tuple[Node, Tensor], Array] = {}  # what an op reads in place of one of its constants
    factors: Mapping[tuple[Node, ...], Array] = {}  # by which a new op multiplies the first input that these ops share


class FloatModel(Protocol):
    """A model as its quantizer takes it. All nodes and tensors are those of `graph`, its main signature."""

    graph: Graph

    def weight(self, tensor: Tensor) -> Array | None:
        """None, unless it is stored as float32."""

    def weight_axes(self, node: Node) -> tuple[int, int] | None:
        """Of a convolution's or a dense layer's weights: the axis of its outputs, and that of its inputs.

        None if the op does more than multiply by them and add its bias.
        """

    def runs(self, samples: Sequence[Sample]) -> Iterator[Mapping[Key, Array]]:
        """The float inputs and results of every op, on each sample."""

    def disturbed(self, edits: Edits, tensors: Sequence[Tensor]) -> Disturbed:
        """The edited model, where noise can be added to any of `tensors`."""
