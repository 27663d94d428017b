"""The most that a kernel which was never timed can differ from its estimate, as far as the catalogue shows.

Each bound is the worst case among the tables of that runtime and kind of processor:

- Another precision: the ratios of int8 to float, over the networks that were timed in both.
- Another op, form or algorithm: the ratios of a kind's fitted time to its stand-in's, each kind left out in turn.
- An op that may leave the NPU: the most time that a split added to a model which another runtime ran whole.
"""

from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from edgemeter.graph.ops import WEIGHTED_FAMILIES
from edgemeter.lowering.rows import KernelKey
from edgemeter.records.runtimes import MICRO, facts_of, is_microcontroller, processor_of
from edgemeter.records.setup import Setup

BOUNDS = Path(__file__).with_name("bounds.json")  # written by the script that refits the catalogue

# Against float: 8 bits. Against a stand-in: another op, algorithm, form of a product, or form of any other op.
Case = Literal["int8", "op", "algorithm", "product", "form"]

_OWN_ALGORITHMS = frozenset(("cubic", "grouped", "sorting"))  # variants that share no code with their op's others


class Split(msgspec.Struct, frozen=True):
    """What it can cost when ops leave an NPU."""

    ops: int
    added_ms: float  # for handing up to that many ops to the CPU and back
    slowdown: float  # of those ops' own work


class Bounds(msgspec.Struct, frozen=True):
    ratios: dict[Case, dict[str, tuple[float, float]]]  # least and most, by runtime and processor, as in `ncnn cpu`
    split: Split


@cache
def bounds() -> Bounds:
    return msgspec.json.decode(BOUNDS.read_bytes(), type=Bounds)


def case_of(key: KernelKey, *, is_op_timed: bool) -> Case:
    if not _OWN_ALGORITHMS.isdisjoint(key.variant.split("_")):
        return "algorithm"
    if key.op.family in WEIGHTED_FAMILIES:
        return "product"
    return "form" if is_op_timed else "op"


def ratios(case: Case, setup: Setup) -> tuple[float, float]:
    """The least and the most, among the catalogue's tables that are most like this setup."""
    groups = bounds().ratios[case]
    if not is_microcontroller(setup):
        groups = {name: ends for name, ends in groups.items() if name.split()[0] != MICRO}
    processor = processor_of(setup)
    family = facts.family if (facts := facts_of(setup)) else None
    choices = [
        [name for name in groups if name.split() == [family, processor]],
        [name for name in groups if name.split()[0] == family],
        [name for name in groups if name.split()[1] == processor],
        list(groups),
    ]
    # Few tables have such a kernel, so each says little of its own runtime.
    chosen = next(filter(None, choices[2:] if case == "algorithm" else choices))
    return min(groups[name][0] for name in chosen), max(groups[name][1] for name in chosen)
