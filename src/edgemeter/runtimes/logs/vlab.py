"""dAIEdge VLab's `report.json`. Its times are microseconds, and its usages are percentages."""

from decimal import Decimal
from typing import Annotated, Any

import msgspec

from edgemeter.records.documents import decode_json
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import without_comments
from edgemeter.records.quantities import MB
from edgemeter.records.results.measurement import Layer, Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.checking import inconsistency
from edgemeter.runtimes.logs.text import LogParser

TOOL = "vlab"

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)] | None
_Count = Annotated[int, msgspec.Meta(ge=0)] | None


class _Times(msgspec.Struct, kw_only=True):
    mean: _Amount = None
    min: _Amount = None
    max: _Amount = None
    std: _Amount = None


class _Layer(_Times, kw_only=True):
    layer_name: str


class _Latency(_Times, kw_only=True):
    latency_per_layers: list[_Layer] | None = None
    troughput: _Amount = None


class _Report(msgspec.Struct, kw_only=True):
    """The keys that have a place in a Measurement."""

    inference_latency: _Latency
    model_file_name: str | None = None
    model_size: _Count = None
    nb_inference: _Count = None
    nb_parameters_model: _Count = None
    inference_engine: str | None = None
    target: str | None = None
    date: str | None = None
    ram_size: _Count = None
    flash_size: _Count = None
    ram_peak_usage: _Amount = None
    temperature: float | None = None


def shifted(value: float | None, places: int) -> float | None:
    """`value` times a power of ten, with its digits as they were."""
    return None if value is None else float(Decimal(repr(value)).scaleb(places))


def read(name: str, document: dict[str, Any]) -> Measurement:
    try:
        report = msgspec.convert(document, _Report, strict=False)
    except msgspec.ValidationError as error:
        raise EdgemeterError(name, f"the VLab report is damaged ({brief(error)})", "Download it again") from error
    times = report.inference_latency
    if not times.mean:
        raise EdgemeterError(name, "the VLab report holds no timing", "See the error.log of that run")
    if "nb_infernece" in document or "ram_peak" in document:
        raise EdgemeterError(
            name, "this is VLab's older layout, whose units are not certain", "Run the benchmark again"
        )
    layers = [
        Layer(
            each.layer_name,
            None,
            shifted(each.mean, -3) or 0.0,
            *(shifted(us, -3) for us in (each.min, each.max, each.std)),
        )
        for each in times.latency_per_layers or ()
        if each.mean is not None
    ]
    rest = {key: value for key, value in document.items() if key not in _Report.__struct_fields__}
    rest |= {"troughput": times.troughput} | ({} if report.ram_size else {"ram_peak_usage": report.ram_peak_usage})
    known = report.ram_size and report.ram_peak_usage
    return Measurement(
        model=report.model_file_name or name,
        setup=Setup(
            device=report.target,
            runtime=report.inference_engine,
            ram_bytes=report.ram_size,
            storage_bytes=report.flash_size,
        ),
        latency_ms=shifted(times.mean, -3),
        statistic="the tool's mean",
        mean_ms=shifted(times.mean, -3),
        min_ms=shifted(times.min, -3),
        max_ms=shifted(times.max, -3),
        std_ms=shifted(times.std, -3),
        runs=report.nb_inference,
        peak_memory_mb=known and (report.ram_size or 0) * known / 100 / MB,
        temperature_c=report.temperature,
        tool=TOOL,
        model_bytes=report.model_size,
        parameters=report.nb_parameters_model,
        date=report.date and report.date.removesuffix("."),
        layers=tuple(layers),
        vlab=rest,
    )


def _read_if_report(name: str, text: str, data: bytes) -> list[Measurement] | None:
    if "inference_latency" not in text or not (report := without_comments(text)).lstrip().startswith("{"):
        return None
    try:
        found = read(name, decode_json(report))
    except msgspec.DecodeError as error:
        raise EdgemeterError(name, f"the VLab report is not whole JSON ({brief(error)})", "Save it again") from error
    if cause := inconsistency(found):
        raise EdgemeterError(name, f"in `inference_latency`, {cause}", "Download the report again")
    return [found]


PARSER = LogParser(TOOL, read_export=_read_if_report)
