"""The emulator, an AArch64 Python, and the runtimes' own AArch64 wheels, all in one folder."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from edgemeter import EdgemeterError
from edgemeter_simulator.hollowing import hollow

QEMU_VERSION = "10.2"
_PYTHON_VERSION = "3.11"
_RUNTIMES = {"ai_edge_litert": "2.3.0", "onnxruntime": "1.32.0", "ncnn": "1.0.20231027"}  # by their wheels' names
_LIBRARIES = "libstdcxx", "libgomp", "xorg-libx11"  # that the wheels link to
_NUMPY = "numpy==2.4.6"
_PLATFORMS = "manylinux2014_aarch64", "manylinux_2_27_aarch64", "manylinux_2_28_aarch64"
_COUNTER_SOURCE = Path(__file__).with_name("counter.c")
_INSTALL = "python -m edgemeter_simulator"


@dataclass(frozen=True, slots=True)
class Toolchain:
    folder: Path

    @property
    def qemu(self) -> Path:
        return self.folder / "tools/bin/qemu-execve-aarch64"

    @property
    def glibc(self) -> Path:
        return self.folder / "tools/aarch64-conda-linux-gnu/sysroot/lib64"

    @property
    def python(self) -> Path:
        return self.folder / f"python/bin/python{_PYTHON_VERSION}"

    @property
    def counter(self) -> Path:
        return self.folder / "counter.so"

    def packages(self, *, is_hollowed: bool) -> Path:
        return self.folder / ("hollowed" if is_hollowed else "wheels")

    def originals(self) -> list[int]:
        """The instructions that were taken out of the hollowed packages."""
        return list(json.loads((self.folder / "originals.json").read_bytes()))

    @property
    def is_installed(self) -> bool:
        stamp = self.folder / "installed"
        return stamp.exists() and stamp.read_text() == _recipe()

    def check(self) -> None:
        if not self.is_installed:
            raise EdgemeterError(self.folder, "the simulator's tools are missing or out of date", f"Run `{_INSTALL}`")


def toolchain() -> Toolchain:
    named = os.environ.get("EDGEMETER_SIMULATOR_TOOLS")
    return Toolchain(Path(named).resolve() if named else user_cache_path("edgemeter") / "simulator")


def _recipe() -> str:
    sources = (Path(__file__), Path(__file__).with_name("hollowing.py"), _COUNTER_SOURCE)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def install(tools: Toolchain) -> None:
    """Needs x86-64 Linux, micromamba and a C compiler."""
    if tools.is_installed:
        return
    _claim(tools.folder)
    create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]
    if not tools.qemu.exists():
        _run([*create, tools.folder / "tools", f"qemu-execve-aarch64={QEMU_VERSION}", "sysroot_linux-aarch64"])
    if not tools.python.exists():
        foreign = ["--platform", "linux-aarch64", "--no-pyc", f"python={_PYTHON_VERSION}", *_LIBRARIES]
        _run([*create, tools.folder / "python", *foreign], CONDA_OVERRIDE_GLIBC="2.36")
    _install_wheels(tools.packages(is_hollowed=False))
    _hollow_copy(tools)
    _run(["cc", "-O2", "-shared", "-fPIC", _COUNTER_SOURCE, "-o", tools.counter])
    (tools.folder / "installed").write_text(_recipe())


def _claim(folder: Path) -> None:
    """Its contents get replaced, so it must be ours."""
    stamp = folder / "installed"
    if folder.exists() and not stamp.exists() and any(folder.iterdir()):
        raise EdgemeterError(folder, "this folder holds other files", "Set EDGEMETER_SIMULATOR_TOOLS to a new one")
    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text("")


def _install_wheels(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    wheels = [_NUMPY, *(f"{name}=={version}" for name, version in _RUNTIMES.items())]
    foreign = ["--python-version", _PYTHON_VERSION, *(f"--platform={each}" for each in _PLATFORMS)]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary", ":all:"]
    _run([*pip, *foreign, "--target", folder, *wheels])


def _hollow_copy(tools: Toolchain) -> None:
    """NumPy stays whole, since it makes the inputs."""
    copy = tools.packages(is_hollowed=True)
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(tools.packages(is_hollowed=False), copy)
    table: dict[int, int] = {}
    for name in _RUNTIMES:
        for library in sorted((copy / name).rglob("*.so*")):
            library.write_bytes(hollow(library.read_bytes(), table))
    (tools.folder / "originals.json").write_text(json.dumps(list(table)))


def _run(command: list[str | Path], **environment: str) -> None:
    if not shutil.which(command[0]):
        raise EdgemeterError(command[0], "this program is not installed", f"Install it, and run `{_INSTALL}` again")
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2]
        raise EdgemeterError(command[0], f"it failed ({said})", f"Mend that, and run `{_INSTALL}` again")
