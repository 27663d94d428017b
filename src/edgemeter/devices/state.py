"""A device's clocks and temperature, as sysfs shows them now."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from edgemeter.devices.cpus import parse_cpus
from edgemeter.devices.transport import Transport
from edgemeter.records.setup import Cluster

_POLICY = "devices/system/cpu/cpufreq/policy*"
_PATTERNS = (
    *(f"{_POLICY}/{name}" for name in ("related_cpus", "cpuinfo_m??_freq", "scaling_*")),
    "devices/system/cpu/cpu*/thermal_throttle/*_throttle_count",
    *(f"class/thermal/thermal_zone*/{name}" for name in ("type", "temp")),
    *(f"class/thermal/cooling_device*/{name}" for name in ("type", "cur_state")),
)
_PROCESSOR = re.compile(r"cpu|soc|pkg|core|big|mid|little|gpu|tsens|ap[_-]", re.IGNORECASE)
# Qualcomm lists battery levels and fixed trip points as zones.
_NOT_A_SENSOR = re.compile(r"lvl|bcl|[iv]bat|^soc$|socd|trip", re.IGNORECASE)
# A Raspberry Pi's firmware slows it unseen by cpufreq. These are its bits 0 to 3. From bit 16, each has happened.
_FIRMWARE = ("low voltage", "a capped clock", "throttling", "its soft heat limit")
_CPU_TEMPERATURE = r"\bTemperature\{mValue=([0-9]{1,3}(?:\.[0-9]+)?), mType=0,"  # a fan's line has the same fields
_SLOWS_PROCESSOR = re.compile(r"cpufreq|processor|devfreq|gpu|powerclamp", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Policy:
    """The cores that share a clock. `files` has the text of each of its sysfs files."""

    path: str  # under the sysfs root
    files: dict[str, str]

    @property
    def cpus(self) -> tuple[int, ...]:
        return parse_cpus(self.files.get("related_cpus") or self.path.rpartition("policy")[2])

    @property
    def governor(self) -> str | None:
        return self.files.get("scaling_governor")

    def khz(self, name: str) -> int | None:
        return int(self.files[name]) if self.files.get(name, "").isdigit() else None

    @property
    def fixed_khz(self) -> int | None:
        """None while the governor is free to move the clock."""
        top = self.khz("scaling_max_freq")
        wanted = self.khz("scaling_setspeed") if self.governor == "userspace" else None
        if wanted:
            return min(wanted, top or wanted)
        return top if top == self.khz("scaling_min_freq") else None


@dataclass(frozen=True, slots=True)
class State:
    policies: tuple[Policy, ...] = ()
    temperature_c: float | None = None  # of the hottest processor zone
    throttle_events: int = 0
    cooling: tuple[str, ...] = ()  # what is slowing a processor down
    firmware: int | None = None  # what `vcgencmd get_throttled` says

    @property
    def is_observable(self) -> bool:
        """Whether throttling would show."""
        return bool(self.policies or self.temperature_c or self.cooling or self.firmware is not None)

    @property
    def clusters(self) -> tuple[Cluster, ...]:
        return tuple(Cluster(policy.cpus, policy.khz("cpuinfo_max_freq")) for policy in self.policies)

    def of(self, cpus: Sequence[int] | None) -> list[Policy]:
        return [policy for policy in self.policies if not cpus or not set(cpus).isdisjoint(policy.cpus)]

    def throttling(self, before: "State", cpus: Sequence[int] | None) -> str | None:
        """The evidence that heat has slowed the device since `before`, or is slowing it."""
        earlier = {policy.path: policy for policy in before.policies}
        for policy in self.of(cpus):
            was = earlier.get(policy.path, policy)
            for name in ("scaling_max_freq", *(("scaling_cur_freq",) if was.fixed_khz else ())):
                old, new = was.khz(name), policy.khz(name)
                if old and new and new < 0.98 * old:
                    return f"the clock of core {policy.cpus[0]} was cut from {old // 1000} to {new // 1000} MHz"
        if self.throttle_events > before.throttle_events:
            return f"the processor throttled {self.throttle_events - before.throttle_events} times"
        now, was_set = self.firmware or 0, before.firmware or 0
        if reported := firmware_causes(now | was_set | (now & ~was_set) >> 16):
            return f"its firmware reports {reported}"
        return f"{self.cooling[0]} is holding it back" if self.cooling else None


def firmware_causes(bits: int) -> str:
    return " and ".join(cause for bit, cause in enumerate(_FIRMWARE) if bits >> bit & 1)


def read_state(transport: Transport, sysfs: str, *, android: bool = False, pi: bool = False) -> State:
    folders: dict[str, dict[str, str]] = {}
    for path, text in transport.read(sysfs, _PATTERNS).items():
        folder, _, name = path.rpartition("/")
        folders.setdefault(folder, {})[name] = text.strip()

    def under(word: str) -> list[dict[str, str]]:
        return [files for folder, files in folders.items() if word in folder]

    zones = [
        (zone.get("type", ""), int(zone["temp"]) / 1000)
        for zone in under("thermal_zone")
        if zone.get("temp", "").isdigit() and 5000 < int(zone["temp"]) < 150_000
        if not _NOT_A_SENSOR.search(zone.get("type", ""))
    ]
    cooling = [
        f"the cooling device {each['type']}"
        for each in under("cooling_device")
        if each.get("cur_state", "0").isdigit() and int(each.get("cur_state", 0))
        if _SLOWS_PROCESSOR.search(each.get("type", ""))
    ]
    service = transport.run("dumpsys thermalservice").output if android else ""
    if status := re.search(r"Thermal Status: ([1-9])", service):
        cooling.append(f"Android's thermal status {status[1]}")
    if not any(_PROCESSOR.search(name) for name, _ in zones):  # some vendors hide sysfs's. Type 0 is a CPU
        current = service.partition("Current temperatures from HAL:")[2]
        zones += [("cpu", float(c)) for c in re.findall(_CPU_TEMPERATURE, current)]
    flags = re.search(r"throttled=(0x[0-9a-fA-F]+)", transport.run("vcgencmd get_throttled").output) if pi else None
    policies = [Policy(folder, files) for folder, files in folders.items() if "/policy" in folder]
    return State(
        policies=tuple(sorted((policy for policy in policies if policy.cpus), key=lambda policy: policy.cpus)),
        temperature_c=max([c for name, c in zones if _PROCESSOR.search(name)] or [c for _, c in zones], default=None),
        throttle_events=sum(int(n) for files in under("thermal_throttle") for n in files.values() if n.isdigit()),
        cooling=tuple(cooling),
        firmware=int(flags[1], 16) if flags else None,
    )
