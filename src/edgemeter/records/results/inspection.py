"""What a model holds."""

import msgspec

from edgemeter.records.results.shown import Shown


class Port(msgspec.Struct, frozen=True):
    """An input or an output. The shape, or a size in it, is None when only a run can tell."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str
    scale: float | None = None
    zero_point: int | None = None


class Inspection(Shown, frozen=True, kw_only=True):
    """What a model holds. `macs` is None when a loop's length or a shape is unknown."""

    model: str
    format: str
    ops: int
    op_types: dict[str, int]
    macs: int | None
    parameters: int
    weights_bytes: int
    peak_tensor_bytes: int | None  # the most that inputs and results take at one time. None if a shape is unknown
    arena_bytes: int | None  # on a microcontroller. None if its runtime there can't load it, or a shape is unknown
    flash_bytes: int | None  # the whole file, which that runtime reads in place. None if it has no such runtime
    lacking_on_micro: tuple[str, ...]  # ops for which that runtime has no kernel
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    signature: str | None
    signatures: tuple[str, ...]
    warnings: tuple[str, ...]
