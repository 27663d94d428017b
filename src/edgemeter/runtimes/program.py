"""Running a benchmark program on a device, once or many times in one call."""

import hashlib
import math
import os
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from shlex import join, quote
from typing import Any

import msgspec

from edgemeter.devices.cpus import mask, parse_cpus
from edgemeter.devices.transport import SHORT_S, last_line
from edgemeter.formats.reading import read_model
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.binaries import find_binary
from edgemeter.runtimes.child.arrays import make_input
from edgemeter.runtimes.driver import Driver, ModelFile, Runs
from edgemeter.runtimes.inputs import describe_inputs
from edgemeter.runtimes.logs.checking import read_run
from edgemeter.runtimes.logs.text import LogParser, clean, failure
from edgemeter.runtimes.session import check_files, how_it_ended
from edgemeter.runtimes.target import Target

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
_MAX_RUNS = 2000
_ACCELERATORS = ("gpu", "npu", "nnapi", "external", "GpuAcc")


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    shape: Sequence[int]
    path: str | None  # of its raw values, on the device


@dataclass(frozen=True, slots=True)
class Call:
    """One start of the program."""

    graph: Graph
    path: str  # of the model, on the device
    runs: Runs = field(default_factory=Runs)
    profile: bool = False
    inputs: Sequence[Input] = ()  # where the program's own, at the stored shapes, won't do
    ranges: Mapping[str, Sequence[int]] = field(default_factory=dict)  # of integer inputs' values, by name
    warnings: tuple[str, ...] = ()  # about its inputs
    folder: str | None = None  # that holds a generated model

    @property
    def signature(self) -> str | None:
        return self.graph.signature if len(self.graph.signatures) > 1 else None


class Program(Driver[Call]):
    """A subclass gives the arguments for a Call, and the parser of what the program prints."""

    parser: LogParser
    wrapper = 'exec "$@"'  # a script that starts the program, which is its arguments

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.device = target.device
        self.binary = find_binary(self.device, target.runtime, target.binary)
        self.libraries = [self.binary.path.rpartition("/")[0]]  # the folders in which the loader looks
        self._setup = target.setup()
        if target.cpus:
            self.device.check_taskset()

    def load(self, model: ModelFile) -> Call:
        graph = model.graph
        if model.data:
            return self._place([model])[0]
        check_files(graph)
        call = Call(graph, self.device.put_file(graph.files()[0], f"model.{graph.format}", graph.external_files))
        return self.with_inputs(call, describe_inputs(graph, model.inputs, model.seed))

    def time(self, model: Call, runs: Runs) -> Measurement:
        found = self._run_as_asked(replace(model, runs=runs))
        return msgspec.structs.replace(found, warnings=model.warnings + found.warnings)

    def profile(self, model: Call, runs: Runs) -> Measurement:
        return self.run(replace(model, runs=runs, profile=True))

    def unload(self, model: Call) -> None:
        if model.folder:
            self.device.discard(model.folder)

    def time_each(self, jobs: Sequence[tuple[ModelFile, Runs]]) -> list[Measurement | EdgemeterError]:
        """Of generated models, with one copy and one call to the device."""
        calls = self._place([model for model, _ in jobs])
        results = self._run_many([replace(call, runs=runs) for call, (_, runs) in zip(calls, jobs, strict=True)])
        self.unload(calls[0])
        return results

    def _place(self, models: Sequence[ModelFile]) -> list[Call]:
        files = {f"{index}.{model.graph.format}": model.data for index, model in enumerate(models)}
        folder = self.device.put(files, f"probes-{os.urandom(4).hex()}")
        return [Call(model.graph, f"{folder}/{name}", folder=folder) for model, name in zip(models, files, strict=True)]

    def with_inputs(self, call: Call, specs: list[dict[str, Any]], generated: Collection[str] | None = None) -> Call:
        """The program makes its own, but for those that the user gave and those whose names are in `generated`.

        The Call lists its inputs only if `generated` is given, or if the program could not tell them from the file.
        """
        wanted = {*(generated or ()), *(spec["name"] for spec in specs if "file" in spec)}
        if generated is None and not (wanted or _is_resized(call.graph)):
            return call
        inputs = []
        for spec in specs:
            path = None
            if spec["name"] in wanted:
                data = make_input(spec).tobytes()
                path = self.device.put({"input": data}, hashlib.sha256(data).hexdigest()[:20]) + "/input"
            inputs.append(Input(spec["name"], spec["shape"], path))
        return replace(call, inputs=inputs)

    @abstractmethod
    def arguments(self, call: Call) -> list[str]:
        """Raises an error for what this build of the program cannot do."""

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
        (result,) = self._run_many([call])
        if isinstance(result, EdgemeterError):
            raise result
        return result

    def _run_as_asked(self, call: Call) -> Measurement:
        """Raises an error unless the accelerator that was asked for took an op.

        Programs fall back on the CPU with little or nothing said, so where the output is silent, a profile decides.
        """
        found = self.run(call)
        asked = _first_delegate(self.target.delegate)
        if asked not in _ACCELERATORS or _ran_on(asked, found):
            return found
        profiled = self.profile(call, Runs())
        if not _ran_on(asked, profiled):
            is_known = profiled.layers or (found.delegation and found.delegation.delegated_ops == 0)
            shown = "took no op" if is_known else "shows no sign of use"
            cause = f"the {asked} delegate {shown}, so the time would be the CPU's"
            raise RunError(call.graph.name, cause, self.accelerator_fix(asked))
        setup = msgspec.structs.replace(found.setup, delegate=profiled.setup.delegate)
        return msgspec.structs.replace(found, setup=setup, delegation=profiled.delegation or found.delegation)

    def accelerator_fix(self, name: str) -> str:
        return "Check its driver, and that it supports the model's ops, or choose another --delegate"

    def _run_many(self, calls: Sequence[Call]) -> list[Measurement | EdgemeterError]:
        limits = [math.ceil(self.target.timeout_s + call.runs.seconds + call.runs.warmup_s) for call in calls]
        outputs = self.execute([self.arguments(call) for call in calls], limits)
        return [self.result(call, limit, *output) for call, limit, output in zip(calls, limits, outputs, strict=True)]

    def execute(self, commands: Sequence[Sequence[str]], limits_s: Sequence[int]) -> list[tuple[int, str]]:
        """The status and output of each, from one call to the device."""
        cpus = self.target.cpus
        marker = f"edgemeter-{os.urandom(4).hex()}"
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
        name = self.parser.name
        if status in (124, 143):  # as GNU's and toybox's timeout report it
            return RunError(call.graph.name, f"{name} did not finish within {limit_s} s", "Raise --timeout")
        found = read_run(self.parser, call.graph.name, text)[0]
        if isinstance(found, EdgemeterError) and status < 2:
            return found
        if isinstance(found, EdgemeterError) or status:
            return failure(call.graph.name, name, text, how_it_ended(status))
        return msgspec.structs.replace(found, model=call.graph.name, setup=self.setup(found.setup))


class CountedProgram(Program):
    """It has no warm-up and no time limit, only a count of runs."""

    def time(self, model: Call, runs: Runs) -> Measurement:
        return super().time(model, self._counted(model, runs))

    def profile(self, model: Call, runs: Runs) -> Measurement:
        return super().profile(model, self._counted(model, runs))

    def _counted(self, call: Call, runs: Runs) -> Runs:
        """With the count that fills their time, by a trial."""
        if not runs.seconds:
            return runs
        trial_ms = self.run(replace(call, runs=replace(runs, count=1))).latency_ms or 1
        return replace(runs, count=min(max(int(1000 * runs.seconds / trial_ms), runs.count), _MAX_RUNS))


def _first_delegate(delegate: str | None) -> str:
    return re.split("[,:]", delegate or "")[0]


def _ran_on(accelerator: str, found: Measurement) -> bool:
    is_named = _first_delegate(found.setup.delegate) == accelerator
    return is_named and not (found.delegation and found.delegation.delegated_ops == 0)


def _is_resized(graph: Graph) -> bool:
    try:
        stored = read_model(graph.files()[0], None, graph.signature)
    except EdgemeterError:  # it has free dimensions
        return True
    return [tensor.shape for tensor in stored.inputs] != [tensor.shape for tensor in graph.inputs]
