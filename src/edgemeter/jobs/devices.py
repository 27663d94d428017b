"""Listing and checking devices."""

import shutil

import msgspec

from edgemeter.devices.adb import Adb
from edgemeter.devices.device import Device
from edgemeter.devices.guard import Busy
from edgemeter.devices.spec import DeviceSpec, named_devices
from edgemeter.devices.state import firmware_causes
from edgemeter.devices.transport import NoSpace
from edgemeter.records.errors import EdgemeterError, LinkError
from edgemeter.records.results.device_report import DeviceReport
from edgemeter.records.setup import Setup
from edgemeter.runtimes.catalog import RUNTIMES, USUAL_RUNTIME
from edgemeter.runtimes.survey import how_to_install, installed_runtimes
from edgemeter.runtimes.target import implied_runtime


def list_devices() -> list[DeviceReport]:
    named = named_devices()
    found = [DeviceReport("local", "local", Device().setup(None))]
    found += [DeviceReport(name, spec.address, None) for name, spec in named.items()]
    if shutil.which("adb"):
        try:
            attached = Adb("adb", DeviceSpec(address="adb://")).attached()
        except EdgemeterError as error:
            return [msgspec.structs.replace(found[0], warnings=(str(error),)), *found[1:]]
        for address, state in ((f"adb://{serial}", state) for serial, state in attached.items()):
            found.append(
                DeviceReport(address, address, None, (f"adb says it is {state}",) if state != "device" else ())
            )
    return found


def check_device(device: str, binary: str | None) -> DeviceReport:
    from edgemeter.runtimes.binaries import find_binary
    from edgemeter.timing.doctor import examine

    with Device(device).connected() as found:
        warnings = found.warnings
        obstacle = None
        try:
            found.lock(0)
        except (Busy, NoSpace) as error:
            warnings.append((obstacle := error).cause)
        state = found.state()
        binary = binary or found.spec.binary
        setup = found.setup(None, state).updated(
            Setup(root=bool(found.root_prefix), runtimes=installed_runtimes(found).names())
        )
        name = implied_runtime(found, binary) or next(iter(installed_runtimes(found).programs), None)
        try:
            if name:
                program = find_binary(found, RUNTIMES[name], binary, push=False)
                setup = setup.updated(Setup(runtime=name, abi=program.abi, binary_sha256=program.sha256))
                warnings += filter(None, [program.warning])
        except EdgemeterError as error:
            if binary or isinstance(error, LinkError):
                raise
            warnings.append(f"{error.cause}. {error.fix}")
        if not (setup.runtimes or name):
            warnings.append(f"no runtime was found. {how_to_install(found, USUAL_RUNTIME)}")
        if state.policies and not all(
            policy.fixed_khz or policy.governor == "performance" for policy in state.policies
        ):
            warnings.append(f"the {setup.governor} governor moves the clock; --frequency pins it, with root")
        if len({cluster.max_khz for cluster in state.clusters}) > 1:
            warnings.append("its cores differ in speed; choose with --cpus")
        if slowed := state.throttling(state, None):
            warnings.append(f"it is throttling: {slowed}")
        elif past := firmware_causes((state.firmware or 0) >> 16):
            warnings.append(f"since it started, its firmware has reported {past}; check its power supply and cooling")
        checks = examine(found, state, binary, obstacle)
    return DeviceReport(found.name, found.spec.address, setup, tuple(warnings), checks)
