"""The program that the emulated Python runs: edgemeter's worker, with one more command."""

import os
from typing import Any

from child.worker import Worker, main

_WARM, _START, _STOP = range(0x51A000, 0x51A003)  # as in counter.c


class CountingWorker(Worker):  # type: ignore[misc]
    def load(self, key: int, source: str | bytes, options: dict[str, Any]) -> float:
        """Tells no time: its digits would change the heap, and so the later counts."""
        super().load(key, source, options)
        return 0.0

    def count(self, key: int) -> None:
        """Run a model once to fill the caches, and once for the counter."""
        run = self.models[key].run
        usual = os.umask(_WARM)
        try:
            run()
            os.umask(_START)
            run()
        finally:
            os.umask(_STOP)
            os.umask(usual)


if __name__ == "__main__":
    main(CountingWorker)
