"""The output of TensorRT's `trtexec`, from version 7 on, and the times and profiles that it exports as JSON."""

import re
from typing import Annotated, Any

import msgspec

from edgemeter.records.documents import decode_json
from edgemeter.records.errors import EdgemeterError, RunError, brief
from edgemeter.records.files import without_comments
from edgemeter.records.results.measurement import Layer, Measurement, summary
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.checking import read_run
from edgemeter.runtimes.logs.text import (
    NUMBER,
    LogParser,
    as_options,
    at_once,
    count,
    failure,
    number,
    option,
    whole,
    word,
)

TOOL, RUNTIME = "trtexec", "tensorrt"

_STAMP = re.compile(r"^.*?\[[0-9/]{8,10}-[0-9:]{8}\] +\[([A-Z])\] ?", re.MULTILINE)
_WARMUP_MS = 200  # its default. Older releases export the runs of that time too
_COPIES = {True: "with copies to and from the GPU", False: "without copies to and from the GPU"}
_FLAGS = "fp16", "bf16", "int8", "fp8", "int4", "best", "noTF32", "useCudaGraph", "noCudaGraph", "useSpinWait"
_SETTINGS = "sparsity", "builderOptimizationLevel"
_ONLY_PROFILE = "it has only a profile, whose total leaves out copies to and from the GPU; add --separateProfileRun"

_Time = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class _Entry(msgspec.Struct, rename="camel"):
    """A run, a layer, or the count of a profile's runs."""

    latency_ms: Annotated[float, msgspec.Meta(gt=0, le=1e12)] | None = None
    start_compute_ms: _Time = _WARMUP_MS
    h2d_ms: _Time | None = msgspec.field(default=None, name="h2dMs")
    in_ms: _Time | None = None  # as older releases call it
    count: int | None = None
    name: str | None = None
    average_ms: _Time | None = None


def read(name: str, text: str) -> list[Measurement]:
    text = _STAMP.sub(lambda found: "ERROR: " if found[1] == "E" else "", text)
    command, layers = (
        word(r"&&&& RUNNING \S+ .*?# (.*)", text) or word(rf"({TOOL} .*)", text) or "",
        _layers(name, text),
    )
    # `Latency` is the copy in, the computation and the copy out. Version 7 has one figure on each line.
    stats = word(r"^\W*Latency: (min.*)", text) or word(r"^\W*Host [Ll]atency\s*\n((?:\W*(?:m|perc).*\n)+)", text) or ""
    stats = re.sub(r"\(end to end.*", "", stats)
    least, most, mean, median = (number(rf"\b{key}(?: =|:) # ms", stats) for key in ("min", "max", "mean", "median"))
    if "&&&& FAILED" in text or not (mean or (layers and not stats)):
        raise failure(name, TOOL, text, "it says FAILED" if "&&&& FAILED" in text else None)
    stated = re.findall(rf"percentile\(({NUMBER})%\) = ({NUMBER}) ms", stats)
    stated += [(share, ms) for ms, share in re.findall(rf"percentile: ({NUMBER}) ms at ({NUMBER})%", stats)]
    percentiles = ({"p50": median} if median else {}) | {f"p{float(share):g}": float(ms) for share, ms in stated}
    streams = count(option(command, "--streams", "--infStreams") or word(r"^\W*(?:Inference )?Streams: (\S+)", text))
    version = word(r"TensorRT version: ([0-9.]+)", text) or _version(whole(r"\[TensorRT v#\]", text))
    gpu = word(r"Selected Device: (.+)", text)
    batch = count(option(command, "--batch") or word(r"^\W*Batch: (\S+)", text))
    copies = _copies(command, text, version)
    variation = number(r"coefficient of varian\w+ = #%", text, 0.01)  # of the GPU's own time
    warnings = at_once(streams or 1, "leave out --infStreams") + ([] if mean else [_ONLY_PROFILE])
    if batch and batch > 1:
        warnings.append(f"each run is a batch of {batch}")
    found = Measurement(
        model=option(command, "--onnx", "--loadEngine", "--uff", "--deploy") or name,
        setup=Setup(
            runtime=RUNTIME,
            runtime_version=version,
            delegate="dla" if count(option(command, "--useDLACore")) or "--useDLACore=0" in command else "gpu",
            product=gpu,
            options=_options(command, batch, copies) if command else None,
        ),
        latency_ms=mean or sum(layer.latency_ms for layer in layers),
        statistic=f"the tool's mean, {_COPIES[copies]}" if mean else "mean of the layers' summed times",
        mean_ms=mean,
        min_ms=least,
        max_ms=most,
        std_ms=variation and mean and variation * (number(r"GPU Compute Time: .*?mean = # ms", text) or mean),
        runs=whole(r"Timing trace has # queries", text) or whole(r"=== Profile \(# iterations", text) or None,
        percentiles_ms=percentiles or None,
        tool=TOOL,
        input_shapes=_input_shapes(command, text, batch) or None,
        layers=layers,
        warnings=tuple(warnings),
    )
    return [found]


def _copies(command: str, text: str, version: str | None) -> bool:
    """Whether the inputs and outputs were copied in each run. From release 11 on, they are not unless asked for."""
    if stated := word(r"^\W*Data transfers: (\w+)", text):
        return stated.lower() != "disabled"
    if (longest := number(r"H2D Latency: .*?max = # ms", text)) is not None:
        return longest > 0
    is_off_by_default = int((version or "0").partition(".")[0] or 0) >= 11
    return "--includeDataTransfers" in command if is_off_by_default else "--noDataTransfers" not in command


def _options(command: str, batch: int | None, copies: bool) -> str:
    flags: dict[str, object] = {flag: True for flag in _FLAGS if re.search(rf"\s--{flag}(?!\S)", command)}
    flags |= {flag: option(command, f"--{flag}") for flag in _SETTINGS}
    return as_options(flags | {"batch": batch if batch != 1 else None, "noDataTransfers": None if copies else True})


def _input_shapes(command: str, text: str, batch: int | None) -> dict[str, tuple[int, ...]]:
    """Those that it bound, or else those that it was asked for. With `--batch`, they leave the batch out."""
    sizes = "([0-9]{1,10}(?:x[0-9]{1,10})*)"
    bound = re.findall(rf"[Ii]nput binding for (.+?) with dimensions {sizes}\b", text)
    asked = re.findall(rf"([^,]+):{sizes}", option(command, "--shapes") or option(command, "--optShapes") or "")
    shapes = {name.strip("'"): tuple(map(int, dims.split("x"))) for name, dims in bound or asked}
    return {name: (batch, *shape) if batch and len(shape) < 4 else shape for name, shape in shapes.items()}


def _version(packed: int | None) -> str | None:
    """8601 is 8.6.1, and 100300 is 10.3.0."""
    if not packed:
        return None
    major, rest = divmod(packed, 1000 if packed < 10_000 else 10_000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _layers(name: str, text: str) -> tuple[Layer, ...]:
    """The name comes first or last, and the median is in later releases only. The mean is always the second figure."""
    if not (table := re.search(r"=== Profile \([0-9]+ iterations ?\) ===\s*\n(.*)\n((?:.*\n?)*)", text)):
        return ()
    figures = rf"{NUMBER}\s+(?P<mean>{NUMBER})\s+" + (rf"{NUMBER}\s+" if "Median" in table[1] else "") + NUMBER
    is_first = table[1].find("Layer") < table[1].find("Time")
    row = re.compile(rf"(?P<name>.*\S)\s+{figures}" if is_first else rf"{figures}\s+(?P<name>\S.*)")
    layers: list[Layer] = []
    for line in filter(None, map(str.strip, table[2].split("\n"))):
        if not (found := row.fullmatch(" ".join(line.split())[-2000:] if is_first else line)):
            break
        if found["name"] == "Total":
            return tuple(layers)
        layers.append(Layer(found["name"], None, float(found["mean"])))
    raise RunError(name, "its profile is cut short, or a row is unreadable", "Give the output as trtexec printed it")


def _read_if_export(name: str, text: str, data: bytes) -> list[Measurement | EdgemeterError] | None:
    is_export = ('"latencyMs"' in text or '"averageMs"' in text) and "&&&& RUNNING" not in text
    return read_run(LogParser(TOOL, read_export, result="Ms"), name, text) if is_export else None


def read_export(name: str, text: str) -> list[Measurement]:
    try:
        entries = msgspec.convert(decode_json(without_comments(text)), list[_Entry], strict=False)
    except msgspec.DecodeError as error:
        raise RunError(
            name, f"not whole JSON as trtexec exports it ({brief(error, 120)})", "Export it again"
        ) from error
    runs = [(entry.start_compute_ms, entry.latency_ms) for entry in entries if entry.latency_ms]
    layers = tuple(Layer(x.name, None, x.average_ms) for x in entries if x.name and x.average_ms is not None)
    if len(runs) + len(layers) < sum(entry.count is None for entry in entries) or not (runs or layers):
        raise RunError(name, "an entry has no `latencyMs`, or no `name` and `averageMs`", "Export it again")
    figures: dict[str, Any]
    if runs:
        steady = [ms for start, ms in runs if start >= _WARMUP_MS] or [ms for _, ms in runs]
        figures = summary(steady) | {"warmup_ms": tuple(ms for _, ms in runs[: len(runs) - len(steady)])}
        copies = any(0 not in (entry.h2d_ms, entry.in_ms) for entry in entries if entry.latency_ms)
        figures |= {"latency_ms": figures["mean_ms"], "statistic": f"mean, {_COPIES[copies]}"}
    else:
        figures = {"latency_ms": sum(x.latency_ms for x in layers) or None, "runs": entries[0].count, "layers": layers}
        figures |= {"statistic": "mean of the layers' summed times", "warnings": (_ONLY_PROFILE.partition(";")[0],)}
    return [Measurement(model=name, setup=Setup(runtime=RUNTIME), tool=TOOL, **figures)]


PARSER = LogParser(
    name=TOOL,
    command=rf"^(?!.*&&&&).*{TOOL}",
    stages=(r"&&&& RUNNING TensorRT\.trtexec", r"=== Performance summary ===|\[I\] Host [Ll]atency\s*$", "&&&& [PF]"),
    evidence=r"=== Profile \([0-9]+ iterations|\bLatency: min = ",
    read=read,
    read_export=_read_if_export,
    result=r"^(?:.*\] )?(?:Latency: |mean: )",
)
