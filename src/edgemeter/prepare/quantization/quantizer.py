"""What the search for a good quantized model needs of each format's own quantizer."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pkgutil import resolve_name
from typing import ClassVar, NamedTuple, Protocol

from edgemeter.formats.catalog import FORMATS
from edgemeter.graph.model import Graph, Node
from edgemeter.prepare.checking import Sample
from edgemeter.prepare.quantization.calibration import Range
from edgemeter.prepare.repair.float_model import Edits, FloatModel, Key


class Work(NamedTuple):
    """What all the tries on one model share."""

    graphs: Sequence[Graph]  # one for each signature
    samples: Sequence[list[Sample]]  # that calibrate each
    skipped: Sequence[Node]  # these are not merged with other ops
    kind: str
    weight_bits: int | None  # None: the quantizer chooses
    read: Callable[[bytes], Graph]  # a form of the model, at the main signature's shapes
    notes: list[str]


class Plan(NamedTuple):
    """One way of quantizing."""

    kind: str
    steps: Mapping[Key, str]  # for the results of the ops that are of another kind
    edits: Edits = Edits()
    ranges: Mapping[Key, Range] = {}  # in the main signature
    empty: Collection[Key] = ()  # the tensors that had no elements on some sample


class Quantizer(Protocol):
    takes_float16: ClassVar[bool]  # weights, which it widens first
    calibrates_branches: ClassVar[bool]  # and loops
    slow_when_dynamic: ClassVar[tuple[str, ...]]  # families of ops that are faster in float
    scales_each_row: ClassVar[bool]  # of a dynamic product's input, and not all rows alike
    levels: int  # of an 8-bit weight, on each side of zero

    def __init__(self, work: Work): ...

    @property
    def model(self) -> FloatModel: ...

    def quantize(self, plan: Plan) -> bytes: ...

    def float_weights(self, data: bytes) -> Counter[str]:
        """The weights of a result that are still float, by the type of op that reads them."""


def quantizer_of(graph: Graph) -> type[Quantizer]:
    found: type[Quantizer] = resolve_name(FORMATS[graph.format].quantizer or "")
    return found
