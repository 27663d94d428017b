"""Starting edgemeter's worker under QEMU, on a machine that looks like a board with one kind of core."""

import os
import subprocess
from pathlib import Path
from typing import IO

import msgspec

from edgemeter.extend import worker_zip
from edgemeter_simulator.cores import Core
from edgemeter_simulator.toolchain import Toolchain

_FEATURES = "fp asimd evtstrm crc32 cpuid"
_FEATURES_OF_8_2 = "atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
_HERE = "/proc/self/cwd"  # the scratch folder, by a name that is always the same
_CORES_TO_AN_L2 = 4  # where they share it


class Misses(msgspec.Struct, array_like=True):
    """Of one cache, in lines."""

    streamed: int  # reads that follow the line before
    scattered: int  # other reads
    written: int

    @property
    def total(self) -> int:
        return self.streamed + self.scattered + self.written


class Counts(msgspec.Struct):
    """Of one run."""

    blocks: list[tuple[int, str]]  # how often each hot one ran, and its instructions, as eight hex digits each
    instructions: int
    cold_instructions: int  # those outside `blocks`
    misses: list[Misses]  # from the L1 outwards


class Emulator:
    def __init__(self, tools: Toolchain, core: Core, worker: str, *, is_hollowed: bool) -> None:
        self.tools = tools
        self.core = core
        self.worker = worker
        self.is_hollowed = is_hollowed

    def start(self, stderr: IO[bytes], scratch: str) -> "subprocess.Popen[bytes]":
        """With no random addresses, hashes or names, so that the same requests give the same counts."""
        tools, core, folder = self.tools, self.core, Path(scratch)
        self._counts = folder / "counts.json"
        (folder / "worker.zip").write_bytes(worker_zip(self.worker))
        (folder / "guest.py").write_bytes(Path(__file__).with_name("guest.py").read_bytes())
        _lay_out_board(folder / "root", core, tools)
        counter = [tools.counter, f"out={self._counts}", f"l1={core.l1_kb}", f"l2={core.l2_kb}", f"l3={core.l3_kb}"]
        environment = {
            "LD_LIBRARY_PATH": tools.python.parents[1] / "lib",
            "PYTHONPATH": f"{_HERE}/worker.zip:{tools.packages(is_hollowed=self.is_hollowed)}",
            "PYTHONHASHSEED": 0,
            "PYTHONDONTWRITEBYTECODE": 1,
            "OMP_NUM_THREADS": 1,
            "TMPDIR": _HERE,
        }
        command: list[str | Path] = ["setarch", "--addr-no-randomize", tools.qemu, "-cpu", core.qemu_cpu]
        command += [
            "-seed",
            "0",
            "-L",
            folder / "root",
            "-plugin",
            ",".join(str(each).replace(",", ",,") for each in counter),
        ]
        command += [word for name, value in environment.items() for word in ("-E", f"{name}={value}")]
        return subprocess.Popen(
            [*command, tools.python, "-P", "-s", f"{_HERE}/guest.py", "runtime.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            cwd=folder,
            env={"PATH": os.defpath},
            start_new_session=True,
        )

    def counts(self) -> Counts:
        """Of the last counted run."""
        return msgspec.json.decode(self._counts.read_bytes(), type=Counts)


def _lay_out_board(root: Path, core: Core, tools: Toolchain) -> None:
    """The files from which runtimes choose their kernels and block sizes. QEMU reads these in place of the host's."""
    count = os.cpu_count() or 1  # the guest is told the host's number for the core that it runs on
    features = f"{_FEATURES} {_FEATURES_OF_8_2}" if core.has_dot_product else _FEATURES
    described = {
        "Features": features,
        "CPU implementer": "0x41",
        "CPU architecture": 8,
        "CPU variant": hex(core.midr >> 20 & 0xF),
        "CPU part": hex(core.midr >> 4 & 0xFFF),
        "CPU revision": core.midr & 0xF,
    }
    lines = "".join(f"{name}\t: {value}\n" for name, value in described.items())
    files: dict[str, object] = {"proc/cpuinfo": "".join(f"processor\t: {cpu}\n{lines}\n" for cpu in range(count))}
    cpus = "sys/devices/system/cpu"
    files |= {f"{cpus}/{name}": f"0-{count - 1}" for name in ("possible", "present", "online")}
    own_l2_kb = core.l2_kb if core.l3_kb else core.l2_kb // _CORES_TO_AN_L2
    caches = [(1, "Data", core.l1_kb), (1, "Instruction", core.l1_kb), (2, "Unified", own_l2_kb)]
    caches.append((3, "Unified", core.l3_kb) if core.l3_kb else (0, "None", 0))
    for cpu in range(count):
        files[f"{cpus}/cpu{cpu}/regs/identification/midr_el1"] = f"{core.midr:#018x}"
        for index, (level, kind, kb) in enumerate(caches):
            cache = {"level": level, "type": kind, "size": f"{kb}K", "shared_cpu_map": f"{1 << cpu:x}"}
            files |= {f"{cpus}/cpu{cpu}/cache/index{index}/{name}": value for name, value in cache.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    for name in ("lib", "lib64"):
        (root / name).symlink_to(tools.glibc)
