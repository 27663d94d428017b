"""Tensors, nodes and the Graph. Weights stay on disk."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from math import prod
from operator import attrgetter
from typing import Any

import msgspec

from edgemeter.graph.attrs import Shape as Shape
from edgemeter.graph.dtypes import ITEM_BYTES
from edgemeter.graph.modules import module_in
from edgemeter.graph.ops import Op

MAX_NODES = 1_000_000
MAX_NESTING = 32
MAX_RANK = 32
MAX_ELEMENTS = 1 << 48


class DamagedModel(ValueError):
    """A model that breaks its format's rules. The message says how."""


class PastLimit(ValueError):
    """A model that may be sound, but is larger or deeper than edgemeter reads."""


# What comes of taking a file's word for an op's operands and attributes, such as a convolution with no weights.
MISFITS = (LookupError, ValueError, ArithmeticError, TypeError)


def misfit(source_op: str, name: str) -> DamagedModel:
    return DamagedModel(f"the operands or attributes of the {source_op} {name} do not fit it")


@contextmanager
def reading_op(source_op: str, name: str) -> Iterator[None]:
    """Around the code that reads one op's operands and attributes from a file."""
    try:
        yield
    except (DamagedModel, PastLimit):
        raise
    except MISFITS as error:
        raise misfit(source_op, name) from error


def check_count(ops: int) -> None:
    if ops > MAX_NODES:
        raise PastLimit(f"it has more than {MAX_NODES:,} ops")


@dataclass(frozen=True, slots=True)
class Quantization:
    """real = scale * (stored - zero_point). With several scales, the figures are the first one's."""

    scale: float | None
    zero_point: int | None = 0
    scales: int = 1
    axis: int = 0


class Tensor(msgspec.Struct, eq=False, gc=False):
    name: str
    shape: Shape | None  # None: only a run can tell
    dtype: str  # a key of DTYPES
    constant: bool = False
    quantization: Quantization | None = None
    value: Any = None  # a NumPy array: small constants, computed shapes, and the weights of a probe
    offset: int | None = None  # where a constant's bytes start in the model file
    slot: int | None = None  # its index, in formats where names need not be unique
    sparse: bool = False
    variable: bool = False  # state that the runtime keeps between runs
    overridable: bool = False  # a stored default that the caller may replace, so runtimes can't fold it

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise ValueError(f"the shape of {self.name!r} is unknown")
        return self.shape

    @property
    def size(self) -> int:
        return prod(self.shape or self.dims)

    @property
    def nbytes(self) -> float:
        return self.size * ITEM_BYTES[self.dtype]


Slots = Sequence[Tensor | None]  # an op's operands as its file lists them, with those that are left out


class Node(msgspec.Struct, eq=False, gc=False):
    """One op. Data comes first among the inputs, then weights, then bias; omitted inputs are left out."""

    name: str
    op: Op
    source_op: str  # what the model's own format calls it
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Any = None  # of a type in `op.schema.attrs`, once all of its shapes are known
    activation: Op | None = None  # that the op applies to its result
    bodies: tuple["Graph", ...] = ()  # the branches of an `if`; the body of a `loop` or a `call`
    scope: str | None = None  # its module's path, where the file records one apart from the name
    macs: int | None = None  # its multiply-adds, where they don't follow from its schema
    packed: tuple[int, int] | None = None  # an input that holds several weights to a byte, and the count of them
    settings: bytes | None = None  # equal for ops that compute the same function. None: the format doesn't say
    backend: str | None = None  # the delegate that runs it, where the file decides that

    @property
    def module(self) -> str:
        """The path of the module or layer that the op came from, such as `layer1.0.conv1`. Empty if none is known."""
        if self.scope is not None:
            return self.scope
        return module_in(self.name) if "/" in self.name or ";" in self.name else ""


inputs_of, outputs_of = attrgetter("inputs"), attrgetter("outputs")


@dataclass(eq=False, slots=True, repr=False)
class Graph:
    """A model's ops, in running order, with the shape and type of each tensor."""

    name: str
    format: str
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    path: str | None = None
    archive: str | None = None  # that it was read from, in which case it has no path
    signature: str | None = None
    signatures: tuple[str, ...] = ()
    external_files: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    origin: Any = None  # for a converted or unpacked model: what keeps its file alive, with the user's own as `files`
    given: Any = None  # the shapes and the named dimensions that it was read with
    bind: Callable[..., "Graph"] | None = None  # ReadOptions to the Graph at other shapes, with nothing parsed again
    decoder: Any = None  # of a language model that is only sizes and weights: what gives its Graph at any tokens
    encoder_decoder: Any = None  # that this Graph is the encoder of
    hides_shapes: bool = False  # it has free dimensions and states no inner shapes, so a runtime knows few of them
    settled: bool = True  # False: some shapes are open or stale until the runtime has been asked
    conflict: Exception | None = None  # between shapes, by the format's schemas. It stands unless the runtime runs it
    has_stale_shapes: bool = False  # they are the stored ones, which may be placeholders
    sized_by: tuple[str, ...] = ()  # the inputs whose values decide some shapes, which are those of generated values
    precision: str = "float32"  # of a generated model, as its builder was asked for

    def walk(self) -> Iterator[Node]:
        """Every node, those in branches and loops included."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def files(self) -> list[str]:
        """The model's file, then those that hold its weights."""
        if self.path is None:
            return []
        return [self.path, *(os.path.join(os.path.dirname(self.path), name) for name in self.external_files)]

    def source_files(self) -> list[str]:
        """The files that the user knows the model by."""
        return list(self.origin.files) if self.origin and self.origin.files else self.files()

    def missing_files(self) -> list[str]:
        return [path for path in self.files()[1:] if not os.path.isfile(path)]

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {self.format}, {len(self.nodes)} ops>"


def unread_results(nodes: list[Node]) -> list[Tensor]:
    """The outputs of a model that does not list them."""
    read = set(chain.from_iterable(map(inputs_of, nodes)))
    return list(filterfalse(read.__contains__, chain.from_iterable(map(outputs_of, nodes))))


def checked_shape(dims: Any) -> Shape:
    """`dims` as a shape, unless no real tensor could have it."""
    shape = tuple(dims)
    if shape and min(shape) < 0:
        raise DamagedModel(f"impossible tensor shape {list(shape[:8])}")
    if len(shape) > MAX_RANK or prod(shape) > MAX_ELEMENTS:
        raise PastLimit(f"a tensor of shape {list(shape[:8])} has more than {MAX_RANK} axes or 2^48 elements")
    return shape


def whole_numbers(given: Iterable[Any]) -> Shape:
    """From a format whose numbers have no types."""
    listed = tuple(given)
    if {int}.issuperset(map(type, listed)):
        return listed
    with suppress(TypeError, ValueError, OverflowError):
        if (whole := tuple(map(int, listed))) == listed:
            return whole
    raise DamagedModel(f'{list(listed)!r:.40} is not whole numbers, such as 8 and not "8"')
