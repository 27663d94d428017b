"""Opening a target's Driver, and the one that stands for our worker."""

from itertools import count
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np

from edgemeter.graph.model import Graph
from edgemeter.records.results.measurement import Delegation, Layer, Measurement
from edgemeter.runtimes.driver import Driver, ModelFile, Runs
from edgemeter.runtimes.session import Session
from edgemeter.runtimes.target import Target
from edgemeter.timing.yardstick import open_session


def open_driver(target: Target) -> Driver[Any]:
    own = target.device.spec.scheme.simulator or target.runtime.driver or ""
    return WorkerDriver(target) if target.uses_worker else resolve_name(own)(target)


class Resident(NamedTuple):
    """A model that a worker holds."""

    key: int
    graph: Graph
    load_ms: float


class WorkerDriver(Driver[Resident]):
    """Its models stay loaded, so the timing protocol can also have them take turns, through `session`."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.session = self.open_session()
        self.keys = count()

    def open_session(self) -> Session:
        return open_session(self.target)

    def revive(self) -> bool:
        """Whether the worker had died, and with it the models that it held."""
        if is_dead := not self.session.alive:
            self.session.close()
            self.session = self.open_session()
        return is_dead

    def load(self, model: ModelFile) -> Resident:
        self.revive()
        key = next(self.keys)
        load_ms = self.session.load(
            key, model.graph, model.data, files=model.inputs, seed=model.seed, is_probe=model.is_probe
        )
        return Resident(key, model.graph, load_ms)

    def time(self, model: Resident, runs: Runs) -> Measurement:
        plan: dict[str, Any] = {"runs": runs.count, "ms": 1000 * runs.seconds, "pace_ms": runs.pace_ms}
        samples_ms = self.session.call(model.graph.name, "time", key=model.key, **plan)
        return self.measurement(samples_ms, setup=self.session.setup, delegation=self.delegation(model))

    def delegation(self, model: Resident) -> Delegation | None:
        if not (told := self.session.call(model.graph.name, "delegation", key=model.key)):
            return None
        totals: dict[str, Any] = {f"{key}_ops": sum(told[key].values()) for key in ("delegated", "fallback")}
        return Delegation(**told, **totals)

    def profile(self, model: Resident, runs: Runs) -> Measurement:
        profiles = self.session.profile(model.graph.name, model.key, runs.count)
        totals: dict[tuple[str, str], list[float]] = {}  # an op in a loop runs several times
        for position, profile in enumerate(profiles):
            for name, op, ms in profile:
                totals.setdefault((name, op), [0.0] * len(profiles))[position] += ms
        names = {(f"#{place}", node.source_op): node.name for place, node in enumerate(model.graph.nodes)}
        layers = tuple(_layer(names.get(key, key[0]), key[1], times) for key, times in totals.items())
        return Measurement(
            model=model.graph.name, setup=self.session.setup, latency_ms=None, statistic=None, layers=layers
        )

    def unload(self, model: Resident) -> None:
        if self.session.alive:
            self.session.call(model.graph.name, "unload", keys=[model.key])

    def close(self) -> None:
        self.session.close()


def _layer(name: str, op: str, times: list[float]) -> Layer:
    spread = (min(times), max(times), float(np.std(times)), float(np.mean(times))) if len(times) > 1 else ()
    return Layer(name, op, float(np.percentile(times, 25)), *spread)
