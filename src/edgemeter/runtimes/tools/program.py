"""Running a benchmark program on a device, once or many times in one call."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from shlex import join, quote

import msgspec

from edgemeter.devices.cpus import mask, parse_cpus
from edgemeter.devices.transport import SHORT_S, last_line
from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.reading import read_run
from edgemeter.runtimes.logs.text import LogParser, clean, failure
from edgemeter.runtimes.session import how_it_ended
from edgemeter.runtimes.target import Target
from edgemeter.runtimes.tools.binaries import find_binary

_LONGEST_COMMAND = 900  # an old adb takes no more
# ADSP_LIBRARY_PATH is where Qualcomm's NPU looks for its libraries.
_SCRIPT = """export LD_LIBRARY_PATH="$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export ADSP_LIBRARY_PATH="${b%/*}${ADSP_LIBRARY_PATH:+;$ADSP_LIBRARY_PATH}"
go() {
 t=; command -v timeout >/dev/null && t="timeout $1"; shift
 $t $pin TRACKED "$b" "$@" </dev/null; s=$?; echo; echo $marker $s
}
$pin grep Cpus_allowed_list /proc/self/status; echo $marker 0
"""
_ACCELERATORS = ("gpu", "npu", "nnapi", "external", "GpuAcc")


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    shape: Sequence[int]
    path: str | None  # of its raw values, on the device


@dataclass(frozen=True, slots=True)
class Call:
    """One start of the program."""

    subject: str
    path: str  # of the model, on the device
    runs: int  # at least
    seconds: float  # at least
    warmup_s: float = 0.0
    profile: bool = False
    plain: bool = False  # one thread and no delegate, whatever the target's are
    pace_ms: float = 0.0
    signature: str | None = None
    inputs: Sequence[Input] = field(default_factory=tuple)
    ranges: Mapping[str, Sequence[int]] = field(default_factory=dict)  # of integer inputs' values, by name
    tests: tuple[Sequence[int], int, int] = ((), 0, 0)  # of a language model: prompts, new tokens, and those cached
    embeds: bool = False  # that language model only embeds its input


class Program(ABC):
    parser: LogParser
    flags: frozenset[str] = frozenset()  # those that this build lists, if it was asked
    wrapper = 'exec "$@"'  # a script that starts the program, which is its arguments

    def __init__(self, target: Target) -> None:
        self.target, self.device = target, target.device
        self.binary = find_binary(self.device, target.runtime, target.binary)
        self.libraries = [self.binary.path.rpartition("/")[0]]  # the folders in which the loader looks
        self._setup = target.setup()
        if target.cpus:
            self.device.check_taskset()

    @abstractmethod
    def arguments(self, call: Call) -> list[str]:
        """Raises an error for what this build of the program cannot do."""

    def runs_for(self, call: Call) -> Call:
        """`call`, for a program that has to be told how many runs fill its time."""
        return call

    def setup(self, told: Setup) -> Setup:
        """With what the program's output said. Threads that it does not echo are those of the flag that it took."""
        is_as_asked = told.delegate and (self.target.delegate or "").startswith(f"{told.delegate}:")
        return msgspec.structs.replace(
            self._setup,
            runtime_version=told.runtime_version,
            delegate=self.target.delegate if is_as_asked else told.delegate,
            threads=told.threads or self._setup.threads,
            cache_type=told.cache_type,
            flash_attention=told.flash_attention,
            options=told.options,
            abi=self.binary.abi,
            binary_sha256=self.binary.sha256,
        )

    def run(self, call: Call) -> Measurement:
        (result,) = self.run_many([call])
        if isinstance(result, EdgemeterError):
            raise result
        return result

    def run_as_asked(self, call: Call) -> Measurement:
        """Raises an error unless the accelerator that was asked for took an op.

        Programs fall back on the CPU with little or nothing said, so where the output is silent, a profile decides.
        """
        found, asked = self.run(call), _first_delegate(self.target.delegate)
        if asked not in _ACCELERATORS or _ran_on(asked, found):
            return found
        profiled = self.run(replace(call, runs=1, seconds=0, warmup_s=0, profile=True))
        if not _ran_on(asked, profiled):
            is_known = profiled.layers or (found.delegation and found.delegation.delegated_ops == 0)
            shown = "took no op" if is_known else "shows no sign of use"
            cause = f"the {asked} delegate {shown}, so the time would be the CPU's"
            raise RunError(call.subject, cause, self.accelerator_fix(asked))
        setup = msgspec.structs.replace(found.setup, delegate=profiled.setup.delegate)
        return msgspec.structs.replace(found, setup=setup, delegation=profiled.delegation or found.delegation)

    def accelerator_fix(self, name: str) -> str:
        return "Check its driver, and that it supports the model's ops, or choose another --delegate"

    def run_many(self, calls: Sequence[Call]) -> list[Measurement | EdgemeterError]:
        limits = [math.ceil(self.target.timeout_s + call.seconds + call.warmup_s) for call in calls]
        outputs = self.execute([self.arguments(call) for call in calls], limits)
        return [self.result(call, limit, *output) for call, limit, output in zip(calls, limits, outputs, strict=True)]

    def execute(self, commands: Sequence[Sequence[str]], limits_s: Sequence[int]) -> list[tuple[int, str]]:
        """The status and output of each, from one call to the device."""
        cpus, marker = self.target.cpus, f"edgemeter-{os.urandom(4).hex()}"
        pinned = f"taskset {mask(cpus)}" if cpus else ""
        settings = {"b": self.binary.path, "libraries": ":".join(self.libraries), "pin": pinned, "marker": marker}
        script = "".join(f"{key}={quote(value)}\n" for key, value in settings.items())
        script += _SCRIPT.replace("TRACKED", self.device.tracked("program", self.wrapper))
        script += "".join(f"go {limit} {join(command)}\n" for command, limit in zip(commands, limits_s, strict=True))
        folder = None
        if len(script) > _LONGEST_COMMAND:
            folder = self.device.put({"calls": script.encode()}, marker)
            script = f"sh {quote(folder)}/calls; rm -r {quote(folder)}"
        try:
            output = self.device.transport.run(script, sum(limits_s) + SHORT_S).output
        except RunError:  # the device has no `timeout`, or the program ignores it
            self.device.end("program")
            raise
        granted, _, *parts = re.split(rf"^{marker} ([0-9]+)$", output, flags=re.MULTILINE)
        if cpus and parse_cpus(granted.rpartition(":")[2]) != cpus:
            cause = f"taskset did not give cores {list(cpus)} ({last_line(granted)})"
            raise EdgemeterError(self.device.name, cause, "Choose cores that are online")
        if len(parts) < 2 * len(commands):
            self.device.check_link()
            raise RunError(self.device.name, f"the run was cut short ({last_line(output)})", "Run it again")
        return [(int(status), clean(text)) for text, status in zip(parts[::2], parts[1::2], strict=False)]

    def result(self, call: Call, limit_s: int, status: int, text: str) -> Measurement | EdgemeterError:
        name = self.parser.command
        if status in (124, 143):  # as GNU's and toybox's timeout report it
            return RunError(call.subject, f"{name} did not finish within {limit_s} s", "Raise --timeout")
        found = read_run(self.parser, call.subject, text)[0]
        if isinstance(found, EdgemeterError) and status < 2:
            return found
        if isinstance(found, EdgemeterError) or status:
            return failure(call.subject, name, text, how_it_ended(status))
        return msgspec.structs.replace(found, model=call.subject, setup=self.setup(found.setup))


def _first_delegate(delegate: str | None) -> str:
    return re.split("[,:]", delegate or "")[0]


def _ran_on(accelerator: str, found: Measurement) -> bool:
    is_named = _first_delegate(found.setup.delegate) == accelerator
    return is_named and not (found.delegation and found.delegation.delegated_ops == 0)


def open_program(target: Target) -> Program:
    assert target.runtime.driver
    program: Program = resolve_name(target.runtime.driver)(target)
    return program
