"""The cycles that a block of instructions takes on a core, when all of its data is in the L1."""

import math
from collections import defaultdict
from collections.abc import Sequence

from edgemeter_simulator.cores import Pipeline, Timing
from edgemeter_simulator.instructions import Instruction

# A block is repeated for so many and a window's worth, and is then timed over as many again.
_SETTLING_INSTRUCTIONS = 48


def block_cycles(block: Sequence[Instruction], pipeline: Pipeline) -> float:
    """Of one more run of it. Only in a loop does a run wait for the results of the run before."""
    is_loop = block[-1].jump == 1 - len(block)
    runs = max(math.ceil((_SETTLING_INSTRUCTIONS + pipeline.window) / len(block)), 2)
    scheduler = _Scheduler(pipeline)
    ends = []
    for _ in range(2 * runs):
        if not is_loop:
            scheduler.forget_results()
        for instruction in block:
            scheduler.issue(instruction)
        ends.append(scheduler.retired[-1])
    return (ends[-1] - ends[runs - 1]) / runs


class _Scheduler:
    """Gives each instruction the first cycle at which it has its operands, its units and a place in the window."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.slot = 0  # the front end's next, counted from the start. A cycle has `width` of them
        self.retired = [0] * max(pipeline.window, 1)
        self.busy: defaultdict[str, set[int]] = defaultdict(set)
        self.ready: dict[str, int] = {}
        self.ready_to_accumulate: dict[str, int] = {}

    def forget_results(self) -> None:
        self.ready.clear()
        self.ready_to_accumulate.clear()

    def issue(self, instruction: Instruction) -> None:
        pipeline = self.pipeline
        timing = pipeline.timings[instruction.kind]
        if pipeline.window:
            self.slot = max(self.slot, self.retired[-pipeline.window] * pipeline.width)
        earliest = max((self.ready.get(name, 0) for name in instruction.reads), default=0)
        earliest = max(earliest, self.ready_to_accumulate.get(instruction.accumulator or "", 0))
        start, held = self._reserve(instruction, timing, max(earliest, self.slot // pipeline.width))
        done = start + held - 1 + timing.latency
        for name in instruction.writes:
            self.ready[name] = done
            self.ready_to_accumulate[name] = start + held - 1 + (timing.accumulate or timing.latency)
        if instruction.stepped:
            self.ready[instruction.stepped] = start + 1
        self.retired.append(max(self.retired[-1], done))
        self._advance(instruction, start + held - 1)

    def _advance(self, instruction: Instruction, last_cycle: int) -> None:
        pipeline = self.pipeline
        if not pipeline.window:  # in order, nothing passes an instruction that waits or takes several cycles
            self.slot = max(self.slot, last_cycle * pipeline.width)
        self.slot += 1
        if instruction.jump is not None and instruction.jump <= 0:  # a taken branch ends the cycle's fetch
            self.slot += -self.slot % pipeline.width

    def _reserve(self, instruction: Instruction, timing: Timing, earliest: int) -> tuple[int, int]:
        """Its first cycle, and for how many it holds its units."""
        pieces = max(math.ceil(instruction.size / timing.bytes), 1)
        if not self.pipeline.window:  # the halves of a vector go down both pipes in one cycle
            while sum(earliest not in self.busy[unit] for unit in timing.units[0]) < min(pieces, len(timing.units[0])):
                earliest += 1
        start, end = None, earliest
        for choices in timing.units:
            cycle = earliest if start is None else start
            taken = [self._take(choices, cycle, timing.cycles) for _ in range(pieces)]
            start = taken[0] if start is None else start
            end = max(end, taken[-1] + timing.cycles)
        assert start is not None
        return start, end - start

    def _take(self, units: Sequence[str], cycle: int, cycles: int) -> int:
        while True:
            for unit in units:
                if self.busy[unit].isdisjoint(needed := range(cycle, cycle + cycles)):
                    self.busy[unit].update(needed)
                    return cycle
            cycle += 1
