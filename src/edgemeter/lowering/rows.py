"""What a cost model is told of a kernel: its key and its size."""

from functools import lru_cache

import msgspec

from edgemeter.graph.ops import Op, ops_named

BLAS_ROWS = 32  # from which llama.cpp hands a product to BLAS, or to a GPU's tiles
FLASH_TILE_ROWS = 64  # from which its flash attention on a CPU takes the queries in tiles
PORTABLE = "portable"  # starts the variant of a kernel in a runtime's plain code
CLAMPS = ops_named("relu relu6 clip")
# With the bytes of a weight.
PACKED_PRECISIONS = {f"int{bits}_{way}": bits / 8 for bits in range(2, 9) for way in ("blocks", "float")}


class KernelKey(str):
    """It names one cost model. As an Op does, it equals the text that files store: `op/precision/variant`."""

    __slots__ = ("op", "precision", "variant")
    op: Op
    precision: str
    variant: str  # the code path that a runtime is likely to take

    def __new__(cls, text: str) -> "KernelKey":
        """Raises ValueError for text that is no key."""
        return _parsed(text)

    @staticmethod
    def of(op: Op, precision: str, variant: str = "") -> "KernelKey":
        return KernelKey(f"{op}/{precision}/{variant}")

    @property
    def is_portable(self) -> bool:
        return self.variant.startswith(PORTABLE)


@lru_cache(1 << 12)
def _parsed(text: str) -> KernelKey:
    key = str.__new__(KernelKey, text)
    op, key.precision, key.variant = key.split("/")
    key.op = Op(op)
    return key


class Size(msgspec.Struct, eq=False, gc=False):
    """A kernel is `groups` loops over `rows` x `columns` results, each of which sums `taps` x `depth` products.

    For an op that only streams data, a row is one contiguous run and `columns` is its length.
    """

    rows: float = 1.0
    columns: float = 1.0
    depth: float = 1.0
    groups: float = 1.0
    taps: float = 1.0
    # Of a convolution or a pool.
    window_span: float = 1.0  # taps along the innermost axis
    window_stride: float = 1.0  # over all axes
    window_dilation: float = 1.0  # the largest
    width: float = 1.0  # rows in one line of the image
    valid: float = 1.0  # the share of taps that fall inside the image
    padded: float = 0.0  # the share of a line whose windows overlap the padding
    # Of other ops.
    transposed: float = 0.0  # 1 when a product's second operand is
    hidden: float = 1.0  # units of a recurrent cell
    axis_step: float = 1.0  # elements between neighbours along the axis that is normalized or sorted
    reduced: float = 1.0  # elements that a reduction makes each result of
    zoom: float = 1.0  # a resize's results for each element of its input
    uneven: float = 0.0  # 1 when it enlarges some axis by no whole factor
    repeats: float = 0.0  # 1 when a whole factor would only repeat each pixel
    inner_length: float = 1.0  # of the innermost axis of what is copied or transposed
    moved_blocks: float = 1.0  # groups of neighbouring axes that a transposition moves as one
    scattered: float = 0.0  # 1 when more than one axis moves, which some runtimes do element by element
    rescaled: float = 0.0  # the share of a concatenation that changes its scale
    # Of every op.
    reads: float = 0.0  # elements of the inputs that change from run to run
    writes: float = 0.0
    item_bytes: float = 0.0
    weight_bytes: float = 0.0
    operands: float = 0.0
    reuses_input: float = 0.0  # 1 when nothing else needs the input, so that the result may overwrite it
    clamp: float = 0.0  # the three kinds of merged work; a clamp is 2 where it takes a pass of its own
    curve: float = 0.0
    residual: float = 0.0
    batch: float = 1.0  # of the whole model
    frames: float = 1.0  # of a 3-D convolution's result

    @property
    def macs(self) -> float:
        return self.rows * self.columns * self.depth * self.groups * self.taps


SIZE_FIELDS = Size.__struct_fields__
Row = tuple[KernelKey, tuple[float, ...], int]  # a kernel's key, its SIZE_FIELDS, and how often it runs
