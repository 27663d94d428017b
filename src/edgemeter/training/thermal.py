"""Keeping a device cool through a build, and noting when that failed."""

import time

from edgemeter.devices.cooling import cool_down
from edgemeter.devices.facts import abi_warning
from edgemeter.devices.state import State
from edgemeter.records.setup import Setup
from edgemeter.runtimes.target import Target

_EVERY_S = 30.0


class ThermalMonitor:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._due = 0.0
        self._first: State | None = None
        self._too_hot: str | None = None
        self._slowed: str | None = None

    def check(self) -> None:
        """Now and then, wait for the device to cool. One that once would not is not waited for again."""
        if time.monotonic() < self._due:
            return
        if self._first:
            self._slowed = self._slowed or self.target.device.state().throttling(self._first, self.target.cpus)
        if not self._too_hot:
            state, self._too_hot = cool_down(self.target.device)
            self._first = self._first or state
        self._due = time.monotonic() + _EVERY_S

    def warnings(self, setup: Setup) -> list[str]:
        slowed = self._slowed and f"the device throttled during the build: {self._slowed}"
        narrow = abi_warning("the runtime", setup.abi, setup.device_abi)
        return [*self.target.device.warnings, *filter(None, (narrow, self._too_hot, slowed))]
