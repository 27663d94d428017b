"""Trying on a device each thing that a measurement may need."""

from collections.abc import Callable
from functools import partial

from edgemeter.devices.device import Device
from edgemeter.devices.state import State
from edgemeter.formats.catalog import EXPORTED, FORMATS
from edgemeter.records.errors import EdgemeterError, LinkError
from edgemeter.records.results.device_report import Ability
from edgemeter.runtimes.binaries import find_binary
from edgemeter.runtimes.catalog import RUNTIMES, runtime_for
from edgemeter.runtimes.driver import Runs
from edgemeter.runtimes.launching import missing_runtime
from edgemeter.runtimes.survey import installed_runtimes
from edgemeter.runtimes.target import Target, choose_target, implied_runtime
from edgemeter.timing.drivers import open_driver
from edgemeter.timing.yardstick import yardstick_model


def examine(device: Device, state: State, binary: str | None, obstacle: EdgemeterError | None) -> tuple[Ability, ...]:
    """`obstacle` is why the device could not be locked. Then nothing is copied or run."""

    def attempt(name: str, trial: Callable[[], object]) -> Ability:
        try:
            trial()
        except LinkError:
            raise
        except EdgemeterError as error:
            return Ability(name, False, error.cause, error.fix)
        return Ability(name, True)

    def copy() -> None:
        if obstacle:
            raise obstacle
        if not device.is_local:
            device.put({"trial": bytes(1 << 16)}, "trial")

    found = [attempt("copy files" if not device.is_local else "lock", copy)]
    if found[0].works:
        for model_format in EXPORTED:
            name = implied_runtime(device, binary, model_format) or runtime_for(device.name, model_format).name
            target = choose_target(RUNTIMES[name], device, binary=binary if RUNTIMES[name].program else None)
            found.append(attempt(f"run {FORMATS[model_format].title}", partial(_run, target)))
    for runtime in (each for each in RUNTIMES.builtin.values() if each.times_replies):
        find = partial(find_binary, device, runtime, None, push=False)
        found.append(attempt(f"run {FORMATS[runtime.format].title}", find))
    found.append(attempt("pin cores", partial(_pin_cores, device, bool(implied_runtime(device, binary)))))
    found.append(attempt("pin the clock", partial(_pin_clock, device, state)))
    blind = "it shows no temperature, clocks or firmware flags", "Let it rest between measurements"
    return (
        *found,
        Ability("see throttling", True) if state.is_observable else Ability("see throttling", False, *blind),
    )


def _run(target: Target) -> None:
    """A small model, as a measurement would start it."""
    if target.uses_worker and target.runtime.name not in installed_runtimes(target.device).packages:
        raise missing_runtime(target.device, target.runtime)
    with open_driver(target) as driver:
        driver.time(driver.load(yardstick_model(target.runtime.format)), Runs(2))


def _pin_cores(device: Device, by_program: bool) -> None:
    device.choose_cpus(device.facts.allowed_cpus[:1])
    if by_program:
        device.check_taskset()


def _pin_clock(device: Device, state: State) -> None:
    """Only whether it could be: nothing is written."""
    device.prefix_to_pin(state.policies)
