"""This machine."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from edgemeter.records.errors import UsageError
from edgemeter.records.setup import Setup

_CPU_ROOT = Path("/sys/devices/system/cpu")
_MAX_CPU = 4095


def allowed_cpus() -> tuple[int, ...]:
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def memory_bytes() -> int | None:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def choose_cpus(cpus: str | Iterable[int]) -> tuple[int, ...]:
    """The cores named by a list such as `0,4-6`, a mask such as `0x70`, or `big`."""
    allowed = allowed_cpus()
    text = (cpus if isinstance(cpus, str) else ",".join(map(str, cpus))).replace(" ", "").lower()
    if text == "big":
        speeds = {cpu: int(_cpufreq(cpu, "cpuinfo_max_freq") or 0) for cpu in allowed}
        slowest = min(speeds.values())
        chosen = {cpu for cpu, speed in speeds.items() if speed > slowest} or set(allowed)
    elif re.fullmatch(r"0x[0-9a-f]{1,1024}", text):
        chosen = {cpu for cpu in range(_MAX_CPU + 1) if int(text, 16) >> cpu & 1}
    elif re.fullmatch(r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*", text):
        spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
        chosen = {cpu for span in spans for cpu in range(min(span), max(span) + 1)}
    else:
        chosen = set()
    if not chosen:
        raise UsageError("--cpus", f"{cpus!r} names no cores", "Write a list such as 4-6, a mask such as 0x70, or big")
    if not hasattr(os, "sched_setaffinity"):
        raise UsageError("--cpus", f"{platform.system()} cannot pin a process to cores", "Leave the option out")
    if missing := sorted(chosen - set(allowed)):  # the kernel would narrow the set without a word
        raise UsageError("--cpus", f"core {missing[0]} is not available", f"Choose from {list(allowed)}")
    return tuple(sorted(chosen))


def describe(cpus: tuple[int, ...] | None) -> Setup:
    """The device's half of a Setup. The frequency is known only when the clock is fixed."""
    core = (cpus or allowed_cpus())[0]
    governor, top = _cpufreq(core, "scaling_governor"), _cpufreq(core, "scaling_max_freq")
    fixed = _cpufreq(core, "scaling_setspeed") if governor == "userspace" else None
    fixed = fixed or (top if top == _cpufreq(core, "scaling_min_freq") else None)
    return Setup(
        device="local",
        cpu=_cpu_name(),
        system=platform.system() or None,
        abi=f"{platform.machine().lower()}{'' if sys.maxsize > 2**32 else ' (32-bit)'}",
        cpus=cpus,
        governor=governor,
        frequency_khz=int(fixed) if fixed and fixed.isdigit() else None,
    )


def start_python(module: str, arguments: list[str], stderr: IO[bytes]) -> "subprocess.Popen[bytes]":
    """Run one of our modules in a child that Ctrl-C does not reach and that imports nothing from the current folder."""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(entry for entry in sys.path if entry and entry != os.getcwd())
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=environment,
        start_new_session=True,
    )


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def _cpufreq(cpu: int, name: str) -> str | None:
    return _read(_CPU_ROOT / f"cpu{cpu}" / "cpufreq" / name)


def _cpu_name() -> str | None:
    text = _read(Path("/proc/cpuinfo")) or ""

    def entry(key: str) -> str | None:
        match = re.search(rf"^{key}\s*: (.+)$", text, re.MULTILINE)
        return " ".join(match[1].split()) if match else None

    name = entry("model name") or entry("Hardware") or entry("Model") or platform.processor() or None
    # Virtual machines give one name to many generations of processor.
    if name and entry("cpu family") and entry("model"):
        return f"{name} (family {entry('cpu family')}, model {entry('model')})"
    return name
