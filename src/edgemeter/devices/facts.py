"""What a device is: the things that don't change during a run."""

import os
import platform
import re
import sys
from dataclasses import dataclass

from edgemeter.devices.cpus import parse_cpus
from edgemeter.devices.local import Local
from edgemeter.devices.transport import Transport

_PROPERTIES = (
    "ro.product.model",
    "ro.soc.model",
    "ro.board.platform",
    "ro.build.version.release",
    "ro.product.cpu.abi",
)
_TOOLS = ("vcgencmd", "taskset")
_ASK_MAC = 'echo "chip=$(sysctl -n machdep.cpu.brand_string)"; echo "board=$(sysctl -n hw.model)"'
_ASK = (
    'echo "system=$(uname -s)"; echo "machine=$(uname -m)"; echo "uid=$(id -u)"; echo "home=$HOME"; '
    f'for key in {" ".join(_PROPERTIES)}; do echo "$key=$(getprop $key 2>/dev/null)"; done; '
    f'for key in {" ".join(_TOOLS)}; do echo "$key=$(command -v $key)"; done; '
    'for t in /data/local/tmp "$TMPDIR" /tmp; do [ -w "$t" ] && break; done; echo "tmp=$t"; '
    'echo "storage=$(df -Pk "$t" 2>/dev/null | tail -n 1)"; '
    f'if [ "$(uname -s)" = Darwin ]; then {_ASK_MAC}; '
    "else echo \"board=$(tr -d '\\0' < /proc/device-tree/model)\"; fi 2>/dev/null"
)
# Arm's own cores, by `CPU part`. A 64-bit kernel gives a program only these codes.
_ARM_CORES = {
    0xC07: "A7",
    0xD03: "A53",
    0xD04: "A35",
    0xD05: "A55",
    0xD07: "A57",
    0xD08: "A72",
    0xD09: "A73",
    0xD0A: "A75",
    0xD0B: "A76",
    0xD0D: "A77",
    0xD41: "A78",
    0xD42: "A78AE",
    0xD44: "X1",
    0xD46: "A510",
    0xD47: "A710",
    0xD48: "X2",
    0xD4D: "A715",
    0xD4E: "X3",
    0xD80: "A520",
    0xD81: "A720",
    0xD82: "X4",
}
_ABIS = {"arm64": "aarch64", "arm64-v8a": "aarch64", "amd64": "x86_64", "i386": "x86", "i686": "x86"}
_MACHINES = {3: "x86", 40: "arm32", 62: "x86_64", 183: "aarch64", 243: "riscv"}


@dataclass(frozen=True, slots=True)
class Facts:
    system: str | None
    abi: str | None
    cpu: str | None
    product: str | None
    uid: int | None
    allowed_cpus: tuple[int, ...]
    ram_bytes: int | None
    storage_bytes: int | None
    temporary_folder: str
    home: str
    tools: frozenset[str]  # those of `_TOOLS` that it has


def read_facts(transport: Transport) -> Facts:
    told = _ask_here(transport) if isinstance(transport, Local) else _ask(transport, _ASK)
    proc = transport.read("/proc", ("cpuinfo", "meminfo", "self/status"))
    cpuinfo, memory = proc.get("cpuinfo", ""), _entry(proc.get("meminfo", ""), "MemTotal")
    allowed = parse_cpus(_entry(proc.get("self/status", ""), "Cpus_allowed_list") or told.get("cpus", ""))
    android = told.get("ro.build.version.release")
    blocks = (*told.get("storage", "").split(), "", "")[1]
    return Facts(
        system=f"Android {android}" if android else told.get("system") or None,
        abi=abi_name(told.get("ro.product.cpu.abi") or told.get("machine", "")),
        cpu=told.get("ro.soc.model") or told.get("chip") or _cpu_name(cpuinfo, told.get("ro.board.platform")),
        product=told.get("ro.product.model") or _entry(cpuinfo, "Model") or told.get("board") or None,
        uid=int(told["uid"]) if told.get("uid", "").isdigit() else None,
        allowed_cpus=allowed or (0,),
        ram_bytes=1024 * int(memory.split()[0]) if memory else None,
        storage_bytes=1024 * int(blocks) if blocks.isdigit() else None,
        temporary_folder=told.get("tmp", "/tmp"),
        home=told.get("home", ""),
        tools=frozenset(filter(told.get, _TOOLS)),
    )


def _ask(transport: Transport, script: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in transport.run(script).output.split("\n") if "=" in line)


def _ask_here(transport: Transport) -> dict[str, str]:
    """Without a shell, which not every system has."""
    import shutil
    import tempfile

    return {
        "system": platform.system(),
        "machine": platform.machine(),
        "uid": str(os.getuid()) if hasattr(os, "getuid") else "",
        "cpus": f"0-{(os.cpu_count() or 1) - 1}",
        "home": os.path.expanduser("~"),
        "chip": platform.processor() if sys.platform == "win32" else "",
        "board": "".join(transport.read("/proc", ["device-tree/model"]).values()).strip("\0"),
        **{tool: shutil.which(tool) or "" for tool in _TOOLS},
        **(_ask(transport, _ASK_MAC) if platform.system() == "Darwin" else {}),
        "tmp": "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir(),  # one lock, whatever TMPDIR says
        "storage": f"- {shutil.disk_usage(tempfile.gettempdir()).total // 1024}",
    }


def _entry(text: str, key: str) -> str | None:
    match = re.search(rf"^{key}\s*:\s*(\S.*)$", text, re.MULTILINE)
    return " ".join(match[1].split()) if match else None


def _cpu_name(cpuinfo: str, platform_name: str | None) -> str | None:
    """Virtual machines give one name to many generations of processor, and so do ARM's kernels."""
    name = _entry(cpuinfo, "model name") or _entry(cpuinfo, "Hardware") or platform_name
    family, model = _entry(cpuinfo, "cpu family"), _entry(cpuinfo, "model")
    codes = re.findall(r"CPU implementer\s*: (0x\w+)\n(?:CPU [av].*\n)*CPU part\s*: (0x[0-9a-f]+)", cpuinfo)
    cores = " + ".join(
        f"Cortex-{known}" if maker == "0x41" and (known := _ARM_CORES.get(int(part, 16))) else f"part {maker}:{part}"
        for maker, part in dict.fromkeys(codes)
    )
    detail = f"family {family}, model {model}" if family and model else cores
    return f"{name} ({detail})" if name and detail else name or cores or _entry(cpuinfo, "Model")


def abi_name(machine: str, bits: int | None = None) -> str | None:
    """One name for what uname, Android and Windows call an architecture. `bits` is the width of a program on it."""
    name = _ABIS.get(machine.lower(), machine.lower())
    if bits == 32:
        name = {"aarch64": "arm32", "x86_64": "x86"}.get(name, name)
    return "arm32" if name.startswith("arm") else name or None


def elf_abi(head: bytes) -> str | None:
    """From the first 20 bytes of a program. None for a script."""
    if len(head) < 20 or head[:4] != b"\x7fELF":
        return None
    machine = int.from_bytes(head[18:20], "little" if head[5] == 1 else "big")
    name = _MACHINES.get(machine, f"ELF machine {machine}")
    return f"riscv{32 * head[4]}" if name == "riscv" else name


def abi_warning(program: str, abi: str | None, device_abi: str | None) -> str | None:
    if abi in ("arm32", "x86", "riscv32") and device_abi and device_abi.endswith("64"):
        return f"{program} is 32-bit ({abi}) on a 64-bit device; a build for {device_abi} can be 1.5 times as fast"
    return None
