"""Tensors, nodes and the Graph. Weights stay on disk."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

Shape = tuple[int, ...]

MAX_NODES = 1_000_000
MAX_NESTING = 32
MAX_RANK = 32
MAX_ELEMENTS = 1 << 48

_BITS = {"bool": 8, "string": 64, "resource": 64, "variant": 64, "unknown": 32, "bfloat16": 16}
for _bits in (2, 4, 8, 16, 32, 64, 128):
    _BITS.update({f"{stem}{_bits}": _bits for stem in ("int", "uint", "float", "complex")})
ITEM_BYTES = {dtype: bits / 8 for dtype, bits in _BITS.items()}


class DamagedModel(ValueError):
    """A model that breaks its format's rules. The message says how."""


class PastLimit(ValueError):
    """A model that may be sound, but is larger or deeper than edgemeter reads."""


# What comes of taking a file's word for an op's operands and attributes, such as a convolution with no weights.
MISFITS = (LookupError, ValueError, ArithmeticError, TypeError)


def misfit(source_op: str, name: str) -> DamagedModel:
    return DamagedModel(f"the operands or attributes of the {source_op} {name} do not fit it")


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


@dataclass(eq=False, slots=True)
class Tensor:
    name: str
    shape: Shape | None  # None: only a run can tell
    dtype: str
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


@dataclass(eq=False, slots=True)
class Node:
    """One op. Data comes first among the inputs, then weights, then bias; omitted inputs are left out."""

    name: str
    op: str  # a key of OPS
    source_op: str  # what the model's own format calls it
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    bodies: tuple["Graph", ...] = ()  # the branches of an `if`; the body of a `loop` or a `call`


@dataclass(eq=False, slots=True, repr=False)
class Graph:
    """A model's ops, in running order, with the shape and type of each tensor."""

    name: str
    format: str
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    path: str | None = None
    signature: str | None = None
    signatures: tuple[str, ...] = ()
    external_files: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    origin: Any = None  # for a converted or unpacked model: what keeps its file alive, with the user's own as `files`
    given: Any = None  # the shapes and the named dimensions that it was read with
    settled: bool = True  # False: some shapes are open or stale until the runtime has been asked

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


def checked_shape(dims: Any) -> Shape:
    """`dims` as a shape, unless no real tensor could have it."""
    shape = tuple(dims)
    if shape and min(shape) < 0:
        raise DamagedModel(f"impossible tensor shape {list(shape[:8])}")
    if len(shape) > MAX_RANK or prod(shape) > MAX_ELEMENTS:
        raise PastLimit(f"a tensor of shape {list(shape[:8])} has more than {MAX_RANK} axes or 2^48 elements")
    return shape
