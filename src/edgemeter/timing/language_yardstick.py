"""The yardstick of a runtime for language models: a small fixed decoder, which its own program times.

It runs on all of the target's threads. Its prompt is bound by arithmetic, and its new tokens by the memory.
Stored predictors hold its time: it must never change.

Its prompt is bound by arithmetic and its new tokens by the memory, so it shows both kinds of noise.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgemeter.formats.language.decoder import Decoder
from edgemeter.formats.language.sizes import Sizes
from edgemeter.formats.language.writer import write_gguf
from edgemeter.formats.reading import read_model
from edgemeter.graph.model import Graph
from edgemeter.records.scratch import ScratchFolder
from edgemeter.runtimes.driver import Driver, ModelFile, Runs

_SIZES = Sizes("llama", 4, 1024, 2816, 16, 4, 64, 1024)  # 48 MB in 8 bits
_RUNS = Runs(4, prompts=[6], new_tokens=3)


@contextmanager
def placed_decoder(driver: Driver[Any], name: str, sizes: Sizes, decoder: Decoder) -> Iterator[tuple[Graph, Any]]:
    """A file of noise on the device: its Graph as it reads back, and the model as the driver knows it."""
    with ScratchFolder() as folder:
        with open(path := Path(folder, "generated.gguf"), "wb") as file:
            file.writelines(write_gguf(sizes, decoder))
        graph = read_model(path)
        graph.name = name
        loaded = driver.load(ModelFile(graph))
        try:
            yield graph, loaded
        finally:
            driver.unload(loaded)


class LanguageYardstick:
    def __init__(self, driver: Driver[Any], loaded: Any) -> None:
        self._driver = driver
        self._loaded = loaded
        self.latest_ms = self._read()

    def _read(self) -> float:
        return sum(
            min(test.samples_ms or [test.latency_ms or 0]) for test in self._driver.time_tokens(self._loaded, _RUNS)
        )

    def around_latest(self) -> tuple[float, float]:
        """The readings before and after whatever ran since the last one."""
        before = self.latest_ms
        self.latest_ms = self._read()
        return before, self.latest_ms


@contextmanager
def language_yardstick(driver: Driver[Any]) -> Iterator[LanguageYardstick]:
    with placed_decoder(driver, "the yardstick model", _SIZES, _SIZES.decoder("Q8_0")) as (_, loaded):
        yield LanguageYardstick(driver, loaded)
