"""The attributes of ops. Each op's row in `graph.ops` says which of these it has."""

from typing import Literal

import msgspec

Shape = tuple[int, ...]


class Attrs(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """Immutable, so nodes can share them and lowering can cache by them."""


class Image(Attrs, frozen=True):
    """Of an op that needs to know which axis holds the channels."""

    channels_last: bool


class Window(Image, frozen=True):
    """Of a convolution or a pool. Each tuple has an entry for each spatial axis."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Shape  # all the starts, then all the ends
    groups: int = 1
    same: bool = False  # in a generated model: the pads are to be written as SAME
    counts_pads: bool = True  # an average divides by the whole window, even where part of that is padding
    rounds_up: bool = False  # a pool takes a last step that overhangs the image


class BatchNorm(Image, frozen=True):
    epsilon: float = 1e-5


class Lrn(Image, frozen=True):
    size: int


class Resize(Image, frozen=True):
    mode: str  # nearest, linear or cubic
    repeats: bool = False  # sample positions are rounded down from the corner, so a whole factor repeats each pixel


class MatMul(Attrs, frozen=True):
    depth: int  # the length of each sum
    transposed: bool = False  # the second operand is
    unpacks: bool = False  # its packed weights become floats, where otherwise its input is rounded to integers
    experts: int = 0  # of a stack of matrices, how many the rows are shared among
    bits: int = 0  # of each weight, where they are packed in blocks with a scale each


class Recurrent(Attrs, frozen=True):
    hidden: int
    steps: int
    batch: int
    directions: int = 1
    time_major: bool = False
    gates: int | None = None  # None: as many as the op usually has
    projection: int = 0


class Attention(Attrs, frozen=True):
    heads: int
    kv_heads: int  # fewer than `heads` where groups of them share keys and values
    queries: int  # tokens
    keys: int  # tokens, those from the cache included
    query_size: int  # elements of all the queries
    cached: int = 0  # the keys that come from the cache
    causal: bool = False
    projected_from: int = 0  # the width of the input, if the op also makes Q, K and V from it
    is_flash: bool = False  # it is one kernel, which never holds all the scores
    cache_dtype: str = ""  # of the keys, where it is not the runtime's usual one


class Scan(Attrs, frozen=True):
    depth: int  # the values of its state that each result is a sum over


class Axis(Attrs, frozen=True):
    axis: int


class Row(Attrs, frozen=True):
    """Of an op that normalizes over several trailing axes."""

    length: int


class Reduce(Attrs, frozen=True):
    axes: Shape | None  # None: all of them, or they are known only at run time


class Transpose(Attrs, frozen=True):
    perm: Shape | None  # None: reversed


class Pad(Attrs, frozen=True):
    mode: Literal["zeros", "constant", "mirror"]
    amounts: Shape | None = None  # all the starts, then all the ends. None: they are an operand


class Slice(Attrs, frozen=True):
    steps: Shape | None
    starts: Shape = ()  # these two only in a generated model
    ends: Shape = ()


class Clip(Attrs, frozen=True):
    low: float
    high: float


class Loop(Attrs, frozen=True):
    trips: int | None  # None: the data decides


class Reorder(Attrs, frozen=True):
    variant: str  # such as to_blocked
    axis: int  # of the channels
    transposes: bool = False  # the plain side has its channels last
