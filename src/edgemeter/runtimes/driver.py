"""The one interface to whatever runs a model: our worker, a benchmark program, or a plug-in's own code."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median
from time import monotonic
from typing import Any, Generic, Self, TypeVar

from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.files import StrPath
from edgemeter.records.results.measurement import Layer, Measurement, summary
from edgemeter.records.tokens import Cache
from edgemeter.runtimes.target import Target

Loaded = TypeVar("Loaded")  # a driver's own handle on a model


@dataclass(frozen=True, slots=True)
class ModelFile:
    """A model to load, and what to feed it."""

    graph: Graph
    data: bytes = b""  # of a generated model. Without them, the file is `graph.path`
    inputs: Mapping[str, StrPath] = field(default_factory=dict)  # .npy files. The other inputs are generated
    seed: int = 0
    is_probe: bool = False  # it stands for layers inside a network, so converting its ends is no part of its time


@dataclass(frozen=True, slots=True)
class Runs:
    """How long to run a model for."""

    count: int = 1  # at least
    seconds: float = 0.0  # at least
    warmup_s: float = 0.0
    pace_ms: float = 0.0  # of rest before each run
    plain: bool = False  # on one thread and with no delegate, whatever the target's are
    # Of a language model: each prompt is a test, and so are the new tokens. All start with `cached` tokens.
    prompts: Sequence[int] = ()
    new_tokens: int = 0
    cached: int = 0
    cache: Cache = field(default_factory=Cache)


class Driver(ABC, Generic[Loaded]):
    """A model that the runtime refuses raises RunError, and a build then goes on without it."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def load(self, model: ModelFile) -> Loaded: ...

    @abstractmethod
    def time(self, model: Loaded, runs: Runs) -> Measurement: ...

    def profile(self, model: Loaded, runs: Runs) -> Measurement:
        """With `layers`, one for each kernel."""
        raise RunError(self.target.runtime.name, "it has no profiler", "Leave out --profile")

    def kernels(self, model: Loaded) -> tuple[Layer, ...]:
        """Those that the runtime makes of the model. Only their `op` is read."""
        return self.profile(model, Runs()).layers

    def clock(self) -> float:
        """The seconds by which a build spends its budget. A simulator counts its work, so that its builds repeat."""
        return monotonic()

    def unload(self, model: Loaded) -> None:
        pass

    def close(self) -> None:
        pass

    def time_each(self, jobs: Sequence[tuple[ModelFile, Runs]]) -> list[Measurement | EdgemeterError]:
        """Loads, times and unloads each in turn. A driver whose calls are slow does them all in one."""
        results: list[Measurement | EdgemeterError] = []
        for model, runs in jobs:
            try:
                with ExitStack() as stack:
                    stack.callback(self.unload, loaded := self.load(model))
                    results.append(self.time(loaded, runs))
            except RunError as error:
                results.append(error)
        return results

    def time_tokens(self, model: Loaded, runs: Runs) -> list[Measurement]:
        """One for each test. Only a runtime whose format holds language models is asked."""
        return [self.time(model, runs)]

    def measurement(self, samples_ms: Sequence[float], **fields: Any) -> Measurement:
        """Of these runs, on the target. `fields` are further ones of a Measurement."""
        fields = {"setup": self.target.setup(), "latency_ms": median(samples_ms), "statistic": "median", **fields}
        return Measurement(model="", **summary(list(samples_ms)), **fields)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
