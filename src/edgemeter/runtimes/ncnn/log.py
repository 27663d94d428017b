"""The output of ncnn's `benchncnn`: its settings, then one line for each model."""

import re

from edgemeter.records.errors import RunError, brief
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.text import NUMBER, LogParser, affinity, as_options, count, failure, shape, word

TOOL = "benchncnn"

_FIGURES = re.compile(rf"(\S+)\s+min *=\s*({NUMBER})\s+max *=\s*({NUMBER})\s+avg *=\s*({NUMBER})")
_CORES = {"1": "its little cores", "2": "its big cores"}
_COMMAND = rf"{TOOL}[\w.-]*['\"]? +[0-9]"
_ARGUMENTS = "loop_count", "num_threads", "powersave", "gpu_device"  # in their order


def read(name: str, text: str) -> list[Measurement | RunError]:
    command = word(rf"^(.*{_COMMAND}.*)$", text) or ""
    words = command.rpartition(TOOL)[2].partition(" ")[2].split()
    asked = {key: value for key, value in zip(_ARGUMENTS, words, strict=False) if re.fullmatch("-?[0-9]+", value)}
    shown = {key: value for key in _ARGUMENTS if (value := word(rf"\b{key} *= *(-?[0-9]+)", text))}
    settings = asked | shown
    gpu, powersave = settings.get("gpu_device"), settings.get("powersave")
    setup = Setup(
        runtime="ncnn",
        delegate=None if gpu is None else "none" if gpu.startswith("-") else "gpu",
        threads=count(settings.get("num_threads")),
        cpus=affinity(command or word(rf"^(.*taskset.*{TOOL}.*)$", text) or ""),
        options=powersave and as_options({"powersave": powersave if powersave in _CORES else None}),
    )
    warnings = [f"powersave kept it to {_CORES[powersave]}"] if powersave in _CORES else []
    for key in (key for key in asked if asked[key] != settings[key]):
        warnings.append(f"its command has {key} {asked[key]}, and its output {shown[key]}, which was taken")
    sizes = shape(word(r"\bshape=\[([0-9, ]+)\](?!,)", command) or "")  # from the width outward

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
            runs=count(settings.get("loop_count")),
            tool=TOOL,
            input_shapes={"": (1, *sizes[::-1])} if sizes else None,
            warnings=tuple(warnings),
        )

    return [result(line) for line in text.split("\n") if re.search(r"\bmin *=", line)] or [failure(name, TOOL, text)]


PARSER = LogParser(
    name=TOOL,
    command=TOOL,
    stages=(r"\bloop_count *= *[0-9]", r"\bcooling_down *= *[0-9]"),
    evidence=r"\smin = +[0-9.,]+\s+max = +[0-9.,]+\s+avg =",
    read=read,
    result=r"\bavg *=",
    has_rows=True,
    positional=_COMMAND,
)
