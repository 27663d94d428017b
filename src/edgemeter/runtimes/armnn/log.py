"""The output of Arm NN's `ExecuteNetwork`, and Arm NN's profile."""

import re
from collections import Counter
from collections.abc import Iterator
from statistics import fmean, median, pstdev
from typing import Any

from edgemeter.records.documents import finite_decoder
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.measurement import Delegation, Layer, Measurement, summary
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.text import (
    NUMBER,
    LogParser,
    affinity,
    arguments_of,
    command_line,
    contradiction,
    count,
    failure,
    option,
    shape,
    whole,
    word,
)

TOOL = "ExecuteNetwork"

_PROFILE = re.compile(r'\{\s*"ArmNN"\s*:')
_DELEGATE = re.compile(r"TfLiteArmnn\w*Delegate|ArmnnSubgraph|by armnn_(?:opaque_)?delegate")
_NEARLY_ALL = 0.98  # of a run's time: a partition that takes this much stands for the run
_BACKENDS = {"Cl": "GpuAcc", "Neon": "CpuAcc", "Ref": "CpuRef"}

Pairs = list[tuple[str, Any]]  # old releases repeat keys


def read(name: str, text: str) -> list[Measurement]:
    command = command_line(TOOL, text)
    layers = profile_layers(name, text)
    arguments = arguments_of(TOOL, command)
    executor = option(arguments, "-T", "--tflite-executor") or ("delegate" if _DELEGATE.search(text) else "parser")
    times, partitions = _times(name, text, is_delegate=executor != "parser")
    if (fatal := word(r"^\s*Fatal: (.+)", text)) or not (times or layers) or not all(times):
        raise failure(name, TOOL, text, fatal)
    steady = times[1:] or times
    warnings = []
    figures: dict[str, Any] = summary(times) | {"samples_ms": tuple(steady)} if times else {}
    if len(times) == 1:
        warnings.append("its one run was the first, which is cold; give it --iterations")
    asked = whole(r"will be executed # times", text) or count(option(arguments, "-I", "--iterations"))
    if asked and len(times) < asked:
        warnings.append(f"the log ends after {len(times)} of {asked} runs")
    if re.search(r"\s(?:-n|--concurrent|-P|--thread-pool-size)\b", arguments):
        warnings.append("requests ran at once, so one alone would be faster; leave out -n and -P")
    if executor == "tflite":
        warnings.append("-T tflite ran it in TFLite's own interpreter, without Arm NN")
    fallback = refused_ops(text)
    seen = [
        backend for prefix, backend in _BACKENDS.items() if any((layer.op or "").startswith(prefix) for layer in layers)
    ]
    if "GpuAcc" in seen:
        warnings.append("a CopyMem layer waits for the GPU, so its time repeats that of the layers before it")
    asked_for = ",".join(re.findall(r"\s(?:-c|--compute)[= ]+([A-Za-z,]+)", arguments))
    listed = re.findall(r"(?m)^(\S+), \[([0-9,]+)\]", word(r"(?s)Inputs in order:(.*?)Outputs in order:", text) or "")
    loading = rf"(?:Initialization|parsing|Optimization|loading|Overall ArmnnSubgraph creation) time: ({NUMBER})"
    found = Measurement(
        model=option(arguments, "-m", "--model-path") or name,
        setup=Setup(
            runtime="armnn",
            runtime_version=word(r"ArmNN v([0-9.]+)", text),
            delegate="none" if executor == "tflite" else asked_for or ",".join(seen) or None,
            threads=count(option(arguments, "--number-of-threads")),
            cpus=affinity(command),
        ),
        latency_ms=median(steady) if times else None,
        statistic="median after the first run" if len(times) > 1 else "the only run" if times else None,
        load_ms=sum(map(float, re.findall(loading, text))) or None,
        first_run_ms=times[0] if times else None,
        warmup_ms=tuple(times[:1] if len(times) > 1 else ()),
        tool=TOOL,
        input_shapes={key: sizes for key, given in listed if (sizes := shape(given))} or None,
        delegation=Delegation(partitions, {}, fallback) if fallback or partitions else None,
        layers=tuple(layers),
        warnings=tuple(warnings),
        **figures,
    )
    return [found]


def _times(name: str, text: str, *, is_delegate: bool) -> tuple[list[float], int | None]:
    """Each run's time, and the number of partitions if Arm NN ran as TFLite's delegate.

    `Execution time` is that of one partition, and `Inference time` that of a whole run, with the ops that fell back.
    """
    wholes: list[float] = []
    parts: list[list[float]] = [[]]
    for match in re.finditer(rf"(Execution|Inference) time: ({NUMBER}) ms", text):
        if match[1] == "Execution":
            parts[-1].append(float(match[2]))
            continue
        if sum(parts[-1]) > float(match[2]) + 0.01 * (len(parts[-1]) + 1):  # each is rounded to 0.01 ms
            cause = f"a run of {match[2]} ms is shorter than its parts, which took {sum(parts[-1]):g} ms"
            raise contradiction(name, text[: match.end()], "Inference time", cause)
        wholes.append(float(match[2]))
        parts.append([])
    partitions = text.count("Overall ArmnnSubgraph creation") or max(map(len, parts[:-1]), default=0)
    executions = [ms for run in parts for ms in run]
    if partitions > 1 or (is_delegate and sum(executions[1 : len(wholes)]) <= _NEARLY_ALL * sum(wholes[1:])):
        return wholes, partitions or None
    return executions or wholes, 1 if is_delegate else None


def refused_ops(text: str) -> dict[str, int | None]:
    """How many ops of each type Arm NN left to another backend, or to TFLite."""
    forms = (r"Layer of type (\w+) is not", r"Operator (\w+) \[[0-9]+\] is not", r"\b([A-Z][A-Z_0-9]+): not")
    return dict(Counter(op for form in forms for op in re.findall(f"{form} supported", text)))


def profile_layers(name: str, text: str) -> list[Layer]:
    """The workloads in the profile that `text` holds, if it holds one."""
    if not (start := _PROFILE.search(text)):
        return []
    try:
        root, _ = finite_decoder(object_pairs_hook=list, strict=False).raw_decode(text, start.start())
        found: dict[tuple[str, int], list[float]] = {}
        for inference in _children(root[0][1], "inference_measurements"):
            for execution in _children(inference, "Execute"):
                workloads = [(key.partition("_#")[0], event) for key, event in execution if _is_workload(key, event)]
                for position, (key, event) in enumerate(workloads):
                    found.setdefault((key, position), []).extend(_microseconds(event))
        return [_layer(key, position, [us / 1000 for us in times]) for (key, position), times in found.items()]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise EdgemeterError(name, "its Arm NN profile is cut short or damaged", "Capture the output again") from error


def _children(event: Pairs, prefix: str) -> Iterator[Pairs]:
    return (child for key, child in event if key.partition("_#")[0] == prefix)


def _is_workload(key: str, event: Any) -> bool:
    return isinstance(event, list) and not key.startswith(("Wall clock", "Working Memory"))


def _microseconds(event: Pairs) -> list[float]:
    """For each run. A GPU's wall clock covers only the call that queues the work, so its kernels are summed."""
    kernels = [dict(child)["raw"] for key, child in event if key.startswith("OpenClKernelTimer/")]
    series = kernels or [dict(next(_children(event, "Wall clock time"), []))["raw"]]
    return [float(sum(run)) for run in zip(*series, strict=False)]


def _layer(key: str, position: int, times: list[float]) -> Layer:
    """Later releases put the layer's own name before the workload's."""
    steady = times[1:] or times
    name, _, op = re.sub(r"(Workload)?_Execute.*", "", key).rpartition("_")
    spread = (min(steady), max(steady), pstdev(steady)) if len(steady) > 1 else ()
    return Layer(name or f"{op}:{position}", op, fmean(steady), *spread)


PARSER = LogParser(
    name=TOOL,
    command=TOOL,
    stages=("No input files provided, input tensors", r"ArmNN v[0-9]", "Optimization time:", "Shutdown time:"),
    evidence=r"(?:Execution|Inference) time: [0-9.]+ ms|\"ArmNN\"\s*:",
    read=read,
    result="(?:Execution|Inference) time:",
)
