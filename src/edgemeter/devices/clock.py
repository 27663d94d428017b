"""Pinning a clock: the scripts that set it and that put it back."""

import re
from collections.abc import Sequence
from shlex import quote

from edgemeter.devices.state import Policy, State
from edgemeter.devices.transport import Transport
from edgemeter.records.errors import EdgemeterError, some

Settings = list[tuple[str, str]]  # sysfs files and their values, in the order to write them

BOOST_S = 0.25  # longer than a phone's boost after a touch

_AS_ROOT = ("sudo -n sh -c", "su 0 sh -c", "su -c")  # Linux, AOSP, Magisk


def choose_khz(device: str, policy: Policy, wanted: int | str) -> int:
    """The step of the policy's clock that is within 1% of `wanted`."""
    cores = "cores " + ",".join(map(str, policy.cpus))
    steps = sorted(
        int(step) for step in policy.files.get("scaling_available_frequencies", "").split() if step.isdigit()
    )
    low, high = (steps[0], steps[-1]) if steps else (policy.khz("cpuinfo_min_freq"), policy.khz("cpuinfo_max_freq"))
    if not (low and high):
        raise EdgemeterError(device, f"the clock range of {cores} is not readable", "Leave out --frequency")
    khz = {"min": low, "max": high}[wanted] if isinstance(wanted, str) else wanted
    nearest = min(steps, key=lambda step: abs(step - khz)) if steps else min(max(khz, low), high)
    if abs(nearest - khz) > 0.01 * khz:
        offered = some([f"{step / 1000:g}" for step in steps], 24) if steps else f"{low / 1000:g} to {high / 1000:g}"
        fix = f"Use {offered} MHz, or choose other cores with --cpus"
        raise EdgemeterError(device, f"{cores} cannot run at {khz / 1000:g} MHz", fix)
    return nearest


def root_prefix(transport: Transport, *, android: bool) -> str | None:
    """The command that runs a script as root without asking for a password, if there is one."""
    for prefix in _AS_ROOT[1:] if android else _AS_ROOT[:1]:
        if transport.run(f"{prefix} 'id -u' </dev/null").output.split()[-1:] == ["0"]:
            return prefix
    return None


def _write(path: str, value: object) -> str:
    return f"echo {quote(str(value))} > {quote(path)}"


def _settings(sysfs: str, policy: Policy, values: Sequence[tuple[str, object]]) -> Settings:
    return [(f"{sysfs}/{policy.path}/{name}", str(value)) for name, value in values if value is not None]


def pin_script(sysfs: str, policy: Policy, khz: int) -> str:
    """Through the `userspace` governor, or, since Android's own kernels lack that, by setting both limits.

    The lower limit is opened first, so that the two never cross.
    """
    values: list[tuple[str, object]] = [("scaling_min_freq", policy.khz("cpuinfo_min_freq"))]
    if "userspace" in policy.files.get("scaling_available_governors", "userspace").split():
        top = policy.khz("cpuinfo_max_freq")
        values += [("scaling_max_freq", top), ("scaling_governor", "userspace"), ("scaling_setspeed", khz)]
    else:
        values += [("scaling_max_freq", khz), ("scaling_min_freq", khz)]
    return " && ".join(_write(*each) for each in _settings(sysfs, policy, values))


def way_back(sysfs: str, readings: Sequence[State], cpus: Sequence[int] | None) -> Settings:
    """What to write to undo a pin.

    Reading a limit gives the one in force, with any cap for heat or boost, and writing that back would make it last.
    So the widest limits among the readings are taken, and the hardware's own while heat is holding the clock down.
    """
    settings: Settings = []
    for seen in zip(*(state.of(cpus) for state in readings), strict=False):
        policy, floor = seen[0], seen[0].khz("cpuinfo_min_freq")
        low = min(filter(None, (each.khz("scaling_min_freq") for each in seen)), default=None)
        high = max(filter(None, (each.khz("scaling_max_freq") for each in seen)), default=None)
        if any(state.cooling for state in readings):
            low, high = floor if low == high else low, policy.khz("cpuinfo_max_freq")
        speed = policy.khz("scaling_setspeed") if policy.governor == "userspace" else None
        limits = [("scaling_min_freq", floor), ("scaling_max_freq", high), ("scaling_min_freq", low)]
        rest = [("scaling_setspeed", speed), ("scaling_governor", policy.governor)]
        settings += _settings(sysfs, policy, [*limits, *rest])
    return settings


def told(settings: Settings) -> str:
    """Such as `schedutil, 576 to 1785.6 MHz`, for each cluster."""
    policies: dict[str, dict[str, str]] = {}
    for path, value in settings:
        folder, _, name = path.rpartition("/scaling_")
        policies.setdefault(folder, {})[name] = f"{int(value) / 1000:g}" if value.isdigit() else value
    return "; ".join(
        f"{own.get('governor')}, {own.get('min_freq')} to {own.get('max_freq')} MHz" for own in policies.values()
    )


def restore_script(settings: Settings) -> str:
    """Every write is tried. It fails if a governor could not be written."""
    steps = (_write(path, value) + (" || s=1" if path.endswith("governor") else "") for path, value in settings)
    return f"s=0; {'; '.join(steps)}; exit $s"


def format_settings(settings: Settings) -> str:
    return "\n".join(f"{path} {value}" for path, value in settings)


def parse_settings(sysfs: str, text: str) -> Settings:
    """Empty unless every line gives a plain word for one of the cpufreq files that pinning changes."""
    path = rf"{re.escape(sysfs)}/devices/system/cpu/cpufreq/policy[0-9]+/scaling_(?:m(?:ax|in)_freq|setspeed|governor)"
    matches = [re.fullmatch(rf"({path}) ([\w-]+)", line, re.ASCII) for line in text.strip().split("\n")]
    return [(match[1], match[2]) for match in matches if match] if all(matches) else []
