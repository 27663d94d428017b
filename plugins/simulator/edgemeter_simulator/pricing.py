"""From the counts of a run to its cycles on a core."""

from collections.abc import Sequence

from edgemeter_simulator.cores import Core
from edgemeter_simulator.emulator import Counts
from edgemeter_simulator.hollowing import restored
from edgemeter_simulator.instructions import Instruction, decoded
from edgemeter_simulator.pipeline import block_cycles


class Pricer:
    def __init__(self, core: Core, originals: Sequence[int]) -> None:
        self.core = core
        self.originals = originals
        self._known: dict[str, float] = {}

    def instructions(self, block: str) -> list[Instruction]:
        """As the runtime's own library has them."""
        words = (int(block[at : at + 8], 16) for at in range(0, len(block), 8))
        return list(map(decoded, restored(words, self.originals)))

    def hot_cycles(self, counts: Counts) -> float:
        for _, block in counts.blocks:
            if block not in self._known:
                self._known[block] = block_cycles(self.instructions(block), self.core.pipeline)
        return sum(runs * self._known[block] for runs, block in counts.blocks)

    def cycles(self, counts: Counts, khz: int) -> float:
        """Memory takes the same time at any clock."""
        stalls = self.core.stalls
        l1 = counts.misses[0]
        return stalls.slack * (
            self.hot_cycles(counts)
            + counts.cold_instructions * stalls.cold_instruction
            + l1.streamed * stalls.streamed_l1_miss
            + l1.scattered * stalls.scattered_l1_miss
            + l1.written * stalls.written_l1_miss
            + counts.misses[-1].total * stalls.memory_ns * khz / 1e6
        )
