"""The output of ncnn's `benchncnn`: its settings, then one line for each model."""

import re

from edgemeter.records.errors import RunError, brief
from edgemeter.records.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.text import NUMBER, LogParser, affinity, count, failure, word

TOOL = "benchncnn"

_FIGURES = re.compile(rf"(\S+)\s+min *=\s*({NUMBER})\s+max *=\s*({NUMBER})\s+avg *=\s*({NUMBER})")
_CORES = {"1": "its little cores", "2": "its big cores"}


def read(name: str, text: str) -> list[Measurement | RunError]:
    def setting(key: str) -> str | None:
        return word(rf"\b{key} *= *(-?[0-9]+)", text)

    gpu, cores = setting("gpu_device"), _CORES.get(setting("powersave") or "")
    setup = Setup(
        runtime="ncnn",
        delegate=None if gpu is None else "none" if gpu.startswith("-") else "gpu",
        threads=count(setting("num_threads")),
        cpus=affinity(word(rf"^(.*taskset.*{TOOL}.*)$", text) or ""),
    )

    def result(line: str) -> Measurement | RunError:
        row = _FIGURES.search(line)
        if not row or not float(row[4]) or len(row[4].partition(".")[2]) < len(row[2].partition(".")[2]):
            cause = f"a line of results is cut short or changed ({brief(line, 80)})"
            return RunError(name, cause, "Give the output as benchncnn printed it")
        return Measurement(
            model=row[1],
            setup=setup,
            latency_ms=float(row[4]),
            statistic="the tool's mean",
            mean_ms=float(row[4]),
            min_ms=float(row[2]),
            max_ms=float(row[3]),
            runs=count(setting("loop_count")),
            tool=TOOL,
            warnings=(f"powersave kept it to {cores}",) if cores else (),
        )

    return [result(line) for line in text.split("\n") if re.search(r"\bmin *=", line)] or [failure(name, TOOL, text)]


PARSER = LogParser(
    command=TOOL,
    stages=(r"\bloop_count *= *[0-9]", r"\bcooling_down *= *[0-9]"),
    evidence=r"\smin = +[0-9.,]+\s+max = +[0-9.,]+\s+avg =",
    read=read,
    result=r"\bavg *=",
)
