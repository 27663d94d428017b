"""A Measurement as dAIEdge VLab's `report.json` and its two logs, with VLab's keys, spelling and units."""

import json
import re
from pathlib import Path
from typing import Any

from edgemeter.records.errors import printable
from edgemeter.records.quantities import MB
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.runtimes import facts_named
from edgemeter.reports import terminal
from edgemeter.runtimes.logs.vlab import shifted

FILES = ("report.json", "user.log", "error.log")

_UNKNOWN = "accuracy ambiant_temperature energy_efficiency load_accelerator load_cpu power_consumption target_id"


def vlab_files(found: Measurement) -> dict[str, bytes]:
    log = [*terminal.result(found, 10), *(f"warning: {printable(each)}" for each in found.warnings)]
    texts = json.dumps(vlab_report(found), indent=2, sort_keys=True) + "\n", "\n".join(log) + "\n", ""
    return {name: text.encode(errors="backslashreplace") for name, text in zip(FILES, texts, strict=True)}


def holds_other_logs(folder: Path) -> bool:
    """Whether a report there would replace a log that is not from an earlier report. Our error.log is empty."""
    user, error = (path.read_bytes() if path.is_file() else b"" for path in (folder / name for name in FILES[1:]))
    return bool(error or (user and not re.match(rb".*\n  setup  .*\n  start  ", user)))


def vlab_report(found: Measurement) -> dict[str, Any]:
    """Every key is present, and null where it is unknown."""
    setup, carried = found.setup, {key: value for key, value in (found.vlab or {}).items() if value is not None}
    mean_ms = found.mean_ms or found.latency_ms
    layers = [
        {"layer_name": each.name, **_times(each.mean_ms or each.latency_ms, each.min_ms, each.max_ms, each.std_ms)}
        for each in found.layers
    ]
    stamp = re.match(r"[0-9-]{10}T[0-9:]{8}(\.[0-9]+)?", found.date or "")
    return {
        **dict.fromkeys(_UNKNOWN.split()),
        "GFLOPs": None if found.macs is None else 2 * found.macs / 1e9,
        "benchmark_type": "TYPE1",
        "date": stamp[0] + ("." if not stamp[1] else "") if stamp else found.date,
        "flash_size": setup.storage_bytes,
        "flash_usage": _percent(found.model_bytes, setup.storage_bytes),
        "inference_engine": facts_named(setup.runtime).in_vlab or setup.runtime,
        "inference_latency": {
            **_times(mean_ms, found.min_ms, found.max_ms, found.std_ms),
            "troughput": carried.pop("troughput", None) or (mean_ms and 1000 / mean_ms),
            "latency_per_layers": layers or None,
        },
        "model_file_name": found.model.replace("\\", "/").rpartition("/")[2],
        "model_size": found.model_bytes,
        "nb_inference": found.runs,
        "nb_parameters_model": found.parameters,
        "postprocess_time": _times(None, None, None, None),
        "preprocess_time": _times(None, None, None, None),
        "ram_peak_usage": _percent(found.peak_memory_mb and found.peak_memory_mb * MB, setup.ram_bytes),
        "ram_size": setup.ram_bytes,
        "target": setup.device,
        "temperature": found.temperature_c,
        "version": 0,
        "version_tag": setup.runtime_version,
        **carried,
    }


def _times(*figures_ms: float | None) -> dict[str, float | None]:
    return {key: shifted(ms, 3) for key, ms in zip(("mean", "min", "max", "std"), figures_ms, strict=True)}


def _percent(part: float | None, whole: int | None) -> float | None:
    return 100 * part / whole if part is not None and whole else None
