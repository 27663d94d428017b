"""Where and how to run: the part of a Setup that the user chooses."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from edgemeter.devices.device import DEFAULT_TIMEOUT_S, Device
from edgemeter.records.errors import UsageError
from edgemeter.records.frequency import parse_frequency
from edgemeter.records.setup import Setup
from edgemeter.runtimes.catalog import FOR_PHONES, RUNTIMES
from edgemeter.runtimes.runtime import Runtime
from edgemeter.runtimes.survey import installed_runtimes


@dataclass(frozen=True, slots=True)
class Target:
    runtime: Runtime
    delegate: str | None
    threads: int = 1
    cpus: tuple[int, ...] | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    device: Device = field(default_factory=Device)
    binary: str | None = None
    frequency: int | str | None = None

    @property
    def uses_worker(self) -> bool:
        """Whether our worker does the timing, and not the runtime's own driver."""
        if self.device.is_simulated:
            return False
        if not (self.runtime.driver and self.runtime.worker) or self.binary:
            return not self.runtime.driver
        found = installed_runtimes(self.device)
        return self.runtime.name in found.packages and self.runtime.name not in found.programs

    def occupy(self) -> None:
        """Lock the device and pin its clock, until it is disconnected."""
        self.device.timeout_s = self.timeout_s
        if self.runtime.is_estimate:
            return
        self.device.lock(self.timeout_s)
        if self.frequency is not None and not self.device.is_simulated:
            self.device.pin(self.cpus, self.frequency)

    def setup(self) -> Setup:
        """Without what only the runtime can tell: its version and ABI."""
        return msgspec.structs.replace(
            self.device.setup(self.cpus),
            runtime=self.runtime.name,
            delegate=self.delegate,
            threads=self.threads,
            runtimes=installed_runtimes(self.device).names() or None,
        )


def implied_runtime(device: Device, binary: str | None, model_format: str = FOR_PHONES.format) -> str | None:
    """The runtime that a binary or a phone implies. None leaves it to the model's format."""
    if model_format not in FOR_PHONES.formats:
        return None
    if binary := binary or device.spec.binary:
        file = os.path.basename(binary).lower()
        readers = (each for each in RUNTIMES.builtin.values() if each.program and model_format in each.formats)
        return next((each for each in readers if str(each.program).lower() in file), FOR_PHONES).name
    return FOR_PHONES.name if device.spec.scheme.is_phone else None


def choose_target(
    runtime: Runtime,
    device: Device | None = None,
    delegate: str | None = None,
    threads: int = 1,
    cpus: str | Iterable[int] | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    binary: str | None = None,
    frequency: str | int | None = None,
) -> Target:
    """`device` must be connected."""
    device = device or Device()
    if not 1 <= threads <= 1024:
        raise UsageError("--threads", f"{threads} is out of range", "Use 1 to 1024")
    if not 0 < timeout_s < 1e6:
        raise UsageError("--timeout", f"{timeout_s} is out of range", "Give a positive time")
    if binary and not runtime.program:
        raise UsageError("--binary", f"{runtime.name} runs through Python", "Use --runtime benchmark_model or armnn")
    if runtime.name == implied_runtime(device, None):
        binary = binary or device.spec.binary
    return Target(
        runtime,
        runtime.delegate_named(delegate),
        threads,
        None if cpus is None else device.choose_cpus(cpus),
        timeout_s,
        device,
        binary,
        None if frequency is None else parse_frequency(frequency),
    )
