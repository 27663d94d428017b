"""What the search for a good quantized model needs of each format's own quantizer."""

from collections import Counter
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import ClassVar, NamedTuple, Protocol

from edgemeter.formats.catalog import FORMATS
from edgemeter.graph.model import Graph, Node
from edgemeter.prepare.checking import Sample


class Recipe(NamedTuple):
    kind: str
    weight_bits: int | None = None  # None: the quantizer chooses


class Quantizer(Protocol):
    takes_float16: ClassVar[bool]  # weights, which it widens first
    calibrates_branches: ClassVar[bool]  # and loops
    slow_when_dynamic: ClassVar[tuple[str, ...]]  # families of ops that are faster in float

    def __init__(self, graphs: Sequence[Graph], recipe: Recipe, samples: Sequence[list[Sample]], notes: list[str]):
        """One Graph for each signature, and for int8 the samples that calibrate it."""

    def quantize(self, skipped: Sequence[Node], layers: Sequence[Node] = (), calibration: str = "minmax") -> bytes:
        """Both `skipped` and `layers` stay in float. The ops of `layers` may still be merged with each other."""

    def float_weights(self, data: bytes) -> Counter[str]:
        """The weights of a result that are still float, by the type of op that reads them."""


def quantizer_of(graph: Graph) -> type[Quantizer]:
    found: type[Quantizer] = resolve_name(FORMATS[graph.format].quantizer or "")
    return found
