"""The output of OpenVINO's `benchmark_app`."""

import re
from typing import Any

from msgspec.structs import replace

from edgemeter.records.errors import RunError
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.text import (
    LogParser,
    affinity,
    arguments_of,
    at_once,
    command_line,
    contradiction,
    count,
    failure,
    number,
    option,
    shape,
    whole,
    word,
)

TOOL = "benchmark_app"

Shapes = dict[str, tuple[int, ...]]

_GROUPS = "Latency for each data shape group"
_MEAN = "(?:Average|AVG|Avg)"
_NAMED_SHAPE = r"([^\s:]+(?::[0-9]+)?) ?: *[\[{(]([0-9, ]+)[\]})]"


def read(name: str, text: str) -> list[Measurement]:
    """A run over several input shapes gives a result for each."""
    command = command_line(TOOL, text)
    overall, _, groups = text.partition(_GROUPS)
    arguments = arguments_of(TOOL, command)
    start = re.search(r"Latency(?: \([0-9]+ percentile\))?:", overall)
    figures = _figures(overall[start.start() :] if start else "")
    if not figures["latency_ms"]:
        raise failure(name, TOOL, text)
    requests = whole(r"# inference requests", text) or count(option(arguments, "-nireq")) or _overlap(text, figures)
    devices = re.findall(r"[\w.]+", word(r"Execution Devices: *\[(.*)\]", text) or "")
    device = ",".join(devices) or option(arguments, "-d", "--target_device")
    threads = word(r"INFERENCE_NUM_THREADS\W+([0-9]+)", text) or option(arguments, "-nthreads")
    found = Measurement(
        model=option(arguments, "-m", "--path_to_model") or name,
        setup=Setup(
            runtime="openvino",
            runtime_version=word(r"Build \.+ ([0-9]{4}\.[0-9]+(?:\.[0-9]+)?)", text),
            delegate=device and device.lower(),
            threads=count(threads),
            cpus=affinity(command),
        ),
        runs=whole(r"Count: *# iterations", text),
        load_ms=number(r"(?:Compile model|Load network) took # ms", text),
        first_run_ms=number(r"First inference took # ms", text),
        tool=TOOL,
        input_shapes=_input_shapes(text, arguments) or None,
        warnings=tuple(at_once(requests, "use -hint latency")),
        **figures,
    )
    stated = _count_of_shapes(text, arguments)
    if groups:
        return _by_shape(name, text, groups, found, stated)
    if stated > 1:
        cause = f"its latency is over {stated} input shapes, so it is not that of any one"
        raise RunError(name, cause, "Run it with -pcseq, which prints a latency for each shape")
    return [found]


def _figures(report: str) -> dict[str, Any]:
    """The fields of a Measurement, from one block of latencies. Old releases print only one percentile."""

    def stat(label: str) -> float | None:
        return number(rf"{label}: *# ms", report) or number(rf"{label}: *# us", report, 0.001)

    percent = whole(r"# percentile", report) or 50
    mean, ranked = stat(_MEAN), stat(r"(?:Median|Latency|percentile\)?)")
    statistic = "mean" if mean else "median" if percent == 50 else f"p{percent}"
    return {
        "latency_ms": mean or ranked,
        "statistic": f"the tool's {statistic}",
        "mean_ms": mean,
        "min_ms": stat("(?:Min|MIN)"),
        "max_ms": stat("(?:Max|MAX)"),
        "percentiles_ms": {f"p{percent}": ranked} if ranked else None,
    }


def _overlap(text: str, figures: dict[str, Any]) -> int:
    """How many requests were under way, where the log does not say."""
    runs, wall_ms = whole(r"Count: *# iterations", text), number(r"Duration: *# ms", text)
    return round(runs * figures["mean_ms"] / wall_ms) if runs and wall_ms and figures["mean_ms"] else 1


def _by_shape(name: str, text: str, groups: str, overall: Measurement, stated: int) -> list[Measurement]:
    blocks = re.split(rf"(?m)^(?=.*{_NAMED_SHAPE.replace('([', '(?:[')})", groups)[1:]
    found: list[Measurement] = []
    for block in blocks:
        heading = re.sub(r"^(?:\[ INFO \])? *(?:[0-9]+\.)?", "", block.partition("\n")[0])
        shapes = {key: shape(sizes) or () for key, sizes in re.findall(_NAMED_SHAPE, heading)}
        figures = _figures(block)
        first = None if found else overall.first_run_ms
        if figures["latency_ms"] and figures["max_ms"]:
            found.append(replace(overall, input_shapes=shapes, runs=None, first_run_ms=first, **figures))
    if len(found) < max(len(blocks), stated, 2):
        raise contradiction(name, text, _GROUPS, "it does not give a whole latency for each of its input shapes")
    return found


def _count_of_shapes(text: str, arguments: str) -> int:
    runs = re.findall(r"(?:\[[0-9, ]+\])+", option(arguments, "-data_shape") or "")
    return whole(r"Defined # tensor groups", text) or max((run.count("[") for run in runs), default=1)


def _input_shapes(text: str, arguments: str) -> Shapes:
    """As the model was last listed, after any resizing. For free dimensions, as the command gave them."""
    listing = re.split(r"(?:Model|Network) outputs:", re.split(r"(?:Model|Network) inputs:", f"\n{text}")[-1])
    rows = re.findall(r"(\S+) \(node: .*/ [\[{](.*)[\]}] *$", listing[0] if listing[1:] else "", re.MULTILINE)
    listed = {key: shape(sizes) for key, sizes in rows}
    given = re.findall(r"([^,\[\]]*)\[([0-9, ]+)\]", option(arguments, "-data_shape", "-shape") or "")
    only = next(iter(listed)) if len(listed) == 1 else ""
    return {key: sizes for key, sizes in (listed | {k or only: shape(v) for k, v in given}).items() if sizes}


PARSER = LogParser(
    name=TOOL,
    command=TOOL,
    stages=(r"\[Step 1/1[01]\]", r"\[Step 7/1[01]\]", r"Dumping statistics report", r"Count: +[0-9]+ iterations"),
    evidence=r"\[Step [0-9]+/1[01]\]|Throughput: +[0-9.]+ FPS",
    read=read,
    result=rf"{_MEAN}:|Latency:",
)
