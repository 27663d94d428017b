"""Finding a benchmark program on a device, or putting the user's own there."""

import os
import re
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from edgemeter.devices.device import Device
from edgemeter.devices.facts import abi_warning, elf_abi
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import open_input, sha256
from edgemeter.runtimes.runtime import Runtime
from edgemeter.runtimes.survey import installed_runtimes

ON_DEVICE = "device:"

# Those that travel with a program or a delegate. The last three are the NPUs' own.
_LIBRARIES = "libarmnn* libLiteRt* libc++_shared libllama* libggml* libQnn* libneuron* libedgetpu*"


class Binary(NamedTuple):
    path: str  # on the device
    sha256: str | None
    abi: str | None
    warning: str | None


def find_binary(device: Device, runtime: Runtime, given: str | None, *, push: bool = True) -> Binary:
    """`given` is a file here, or else a path on the device. `device:PATH` is always the latter."""
    program = runtime.program or runtime.name
    if given and os.path.isfile(given) and not device.is_local:
        with open_input(given) as file:
            head = file.read(20)
            digest = sha256(given)
        path = place(device, given, program) if push else given
        if push:
            device.transport.check(f"chmod 755 {quote(path)}", f"make {program} executable")
    else:
        found = installed_runtimes(device).programs.get(runtime.name)
        if not (path := device.expanded((given or "").removeprefix(ON_DEVICE)) or (found.path if found else "")):
            fix = f"{runtime.where_to_get}, and name it with --binary"
            raise EdgemeterError(device.name, f"no {program} was found on it", fix)
        path, head, digest = _examine(
            device, os.path.abspath(path) if device.is_local and os.path.isfile(path) else path
        )
    abi = elf_abi(head)
    own = device.facts.abi
    if abi and own and abi[:1] != own[:1]:  # arm32 and aarch64, x86 and x86_64, or two widths of RISC-V
        raise EdgemeterError(given or path, f"it is built for {abi}, and the device is {own}", f"Use a build for {own}")
    return Binary(path, digest or None, abi, abi_warning(program, abi, own))


def place(device: Device, path: str, name: str) -> str:
    """Where the device finds a program or a library: pushed if it is a file here, else already there."""
    if device.is_local or not os.path.isfile(path):
        return os.path.abspath(path) if os.path.isfile(path) else device.expanded(path.removeprefix(ON_DEVICE))
    beside = {
        each.name for stem in _LIBRARIES.split() for each in Path(path).parent.glob(f"{stem}.so*") if each.is_file()
    }
    return device.put_file(path, name, sorted(beside - {name}))


def _examine(device: Device, path: str) -> tuple[str, bytes, str]:
    script = (
        f'p={quote(path)}; [ -f "$p" ] || p=$(command -v "$p") || exit 3; [ -x "$p" ] || exit 4; echo "path $p"; '
        'echo head $(od -An -v -tx1 -N20 "$p"); echo hash $(sha256sum < "$p")'
    )
    status, output = device.transport.run(script)
    if status:
        cause, fix = (
            ("it is not executable", "Run chmod +x on it") if status == 4 else ("no such file", "Check --binary")
        )
        raise EdgemeterError(path, cause + ("" if device.is_local else f", here or on {device.name}"), fix)
    told = dict(re.findall(r"^(path|head|hash) (.*)$", output, re.MULTILINE))
    head = bytes.fromhex("".join(re.findall(r"\b[0-9a-f]{2}\b", told.get("head", ""))))
    return told["path"], head, "".join(re.findall(r"^[0-9a-f]{64}", told.get("hash", "")))
