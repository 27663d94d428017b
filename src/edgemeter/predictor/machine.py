"""What timing showed of a device's hardware. Cost terms read it, so the same terms serve any processor."""

from typing import Annotated, NamedTuple

import msgspec

from edgemeter.lowering.rows import KernelKey
from edgemeter.records.quantities import MB

_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e15)]
_Side = Annotated[int, msgspec.Meta(ge=1, le=1024)]


class Tile(NamedTuple):
    """The block of a product that a microkernel computes at once. A smaller block takes as long."""

    rows: _Side = 1
    columns: _Side = 1
    depth: _Side = 1


class Microkernel(msgspec.Struct, frozen=True):
    tile: Tile
    peak_gmacs: _Positive  # billions of multiply-adds a second, on whole tiles


class Cache(msgspec.Struct, frozen=True):
    size_bytes: _Positive  # that one thread gets to use, which on a shared machine is less than the chip has
    gb_per_s: _Positive | None = None


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    l2: Cache  # a core's own
    l3: Cache  # the last level
    memory_gb_per_s: _Positive | None = None
    microkernels: dict[KernelKey, Microkernel] = {}

    def tile_of(self, key: KernelKey) -> Tile:
        found = self.microkernels.get(key)
        return found.tile if found else USUAL_TILE


USUAL_TILE = Tile(1, 8, 1)
USUAL_MACHINE = Machine(l2=Cache(MB), l3=Cache(16 * MB))  # stands in for one that was not timed
