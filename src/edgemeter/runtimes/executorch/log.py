"""The output of ExecuTorch's `executor_runner`. Its last line is a total over all the runs, the cold one included."""

import re
from statistics import median
from typing import Any

from edgemeter.records.errors import RunError
from edgemeter.records.results.measurement import Measurement, summary
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.text import (
    NUMBER,
    LogParser,
    affinity,
    agree,
    command_line,
    contradiction,
    failure,
    number,
    whole,
    word,
)

TOOL = "executor_runner"

_DONE, _THREADS = "Model executed successfully", "Resetting threadpool with num threads"
_TOOK = "[0-9] inferences? took [0-9.]+ ms"  # as the runners for Qualcomm's and others' NPUs put it


def read(name: str, text: str) -> list[Measurement]:
    times = [float(ms) for ms in re.findall(rf"Iteration [0-9]+ of [0-9]+: ({NUMBER}) ms", text)]
    runs, total = whole(rf"{_DONE} # time", text), number(rf"{_DONE} [0-9]+ time\(s\) in # ms", text)
    if re.search(_TOOK, text):
        runs, total = whole(r"\b# inferences? took", text), number(r"inferences? took # ms", text)
    if fatal := word(r"^\W*F [0-9:.]+ executorch:\S+ (.+)", text):
        raise failure(name, TOOL, "", fatal)
    if re.search(rf"{_DONE}(?: [0-9]+ time\(s\))?\.", text) and not times:
        raise RunError(name, f"this build of {TOOL} prints no time", "Build it from a later ExecuTorch")
    if not (times or (runs and total)) or not all(times):
        raise failure(name, TOOL, text)
    if times and runs and total and (len(times) != runs or not agree(sum(times), total, 0.01 * total)):
        cause = f"{len(times)} runs that add up to {sum(times):g} ms do not fit {runs} runs in {total:g} ms"
        raise contradiction(name, text, _DONE, cause)
    figures: dict[str, Any]
    warnings = []
    if len(times) > 1:
        figures = summary(times) | {"samples_ms": tuple(times[1:]), "warmup_ms": (times[0],), "first_run_ms": times[0]}
        figures |= {"latency_ms": median(times[1:]), "statistic": "median after the first run"}
    else:
        mean, runs = (times[0], 1) if times else ((total or 0) / (runs or 1), runs)
        figures = {"latency_ms": mean, "mean_ms": mean, "runs": runs, "first_run_ms": mean if runs == 1 else None}
        figures["statistic"] = "the only run" if runs == 1 else "mean, with the first run"
        cold = "its one run was the first" if runs == 1 else "the mean includes the first run"
        warnings.append(f"{cold}, which is cold; raise --num_executions")
    if times and len(times) < (asked := whole(r"Iteration [0-9]+ of #", text) or 0):
        warnings.append(f"the log ends after {len(times)} of {asked} runs")
    found = Measurement(
        model=word(r"Model file (.+) is loaded", text) or name,
        setup=Setup(
            runtime="executorch", threads=whole(f"{_THREADS} = #", text), cpus=affinity(command_line(TOOL, text))
        ),
        load_ms=number(r"Model loaded in # ms", text),
        tool=TOOL,
        warnings=tuple(warnings),
        **figures,
    )
    return [found]


PARSER = LogParser(
    name=TOOL,
    command=rf"{TOOL}(?!\.cpp)",
    # Releases differ in when they set the threads.
    stages=(_THREADS, "Model file .+ is loaded", _THREADS, f"{_DONE}|{_TOOK}"),
    evidence=rf"\bF [0-9:.]+ executorch:\w*{TOOL}\.cpp|Iteration [0-9]+ of [0-9]+: [0-9.]+ ms",
    read=read,
    result=f"{_DONE}|Iteration|{_TOOK}",
)
