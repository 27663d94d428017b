"""The tables of microcontrollers: one for each part, and one for each core and runtime, pooled by the clock."""

import re
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace
from networks import Row, records
from recipe_rows import build_graphs, grouped, rows_of, table_of

ST = "Latencies, RAM and flash from STMicroelectronics, github.com/STMicroelectronics/stm32ai-modelzoo. No licence."
MLPERF_TINY = "Latencies and energies from the submissions to MLPerf Tiny (MLCommons). Apache 2.0 licence."
TINYENGINE = "Latencies, RAM and flash from the MIT HAN Lab, github.com/mit-han-lab/tinyengine. MIT licence."
TINYMAIX = "Latencies from Sipeed and its contributors, github.com/sipeed/TinyMaix. Apache 2.0 licence."

_ST_BOARDS = {"STM32H747I-DISCO": "stm32h747", "B-U585I-IOT02A": "stm32u585", "STM32F769I-DISCO": "stm32f769"}
# Each part's latest round with a runtime that anyone can get: its name, and the `system` of that submission.
_SUBMISSIONS = {
    "stm32l4r5-cubeai-cpu": ("v1.3", "NUCLEO_L4R5ZI-P"),
    "stm32u575-cubeai-cpu": ("v1.3", "NUCLEO_U575ZI_Q"),
    "stm32u385-cubeai-cpu": ("v1.3", "NUCLEO_U385RG_Q"),
    "stm32h7a3-cubeai-cpu": ("v1.2", "NUCLEO.H7A3ZI.Q$"),
    "stm32l4r5-microtvm-cpu": ("v1.0", "microtvm_cmsis_nn/NUCLEO_L4R5ZI"),
    "nrf5340-microtvm-cpu": ("v1.0", "microtvm_cmsis_nn/NRF5340-DK"),
    "ra6m4-renesas-cpu": ("v0.7", "EK-RA6M4"),
    "rx65n-renesas-cpu": ("v0.7", "RX65N"),
    "ra8d1-renesas-cpu": ("v1.2", "EK-RA8D1"),
    "xg24-tflm-mvp": ("v1.0", "silicon_labs_xG24"),
    "andes-d25f-tflm-cpu": ("v0.7", "AndesCore_d25_"),
    "andes-d45-tflm-cpu": ("v0.7", "AndesCore_d45_"),
}
_ROUND_YEARS = {"v0.7": "2022", "v1.0": "2022", "v1.2": "2024", "v1.3": "2025"}
_H743_RUNTIMES = {"cmsis-nn": "tflm", "x-cube-ai": "cubeai", "tinyengine": "tinyengine"}
_H743_MHZ = 480
_TINYMAIX_PARTS = ("ESP32", "ESP32-S3", "ESP32-C3", "RP2040", "CH32V307", "HPM6750")
_TINYMAIX_CORES = {"ARM CM0+": "Cortex-M0+", "ARM CM3": "Cortex-M3", "ARM CM4": "Cortex-M4", "ARM CM7": "Cortex-M7"}
_RP2040_MHZ = 133  # its figures are of an overclocked one
_ROUNDED_MS = 10  # TinyMaix's shorter figures have one digit
# Each core's name, and the clock that its predictors are for unless another is asked.
_CORES = {
    "Cortex-M0+": ("cortex-m0plus", 64),
    "Cortex-M3": ("cortex-m3", 72),
    "Cortex-M4": ("cortex-m4", 120),
    "Cortex-M33": ("cortex-m33", 160),
    "Cortex-M7": ("cortex-m7", 400),
    "Cortex-M85": ("cortex-m85", 480),
}


def network_of(row):
    """None for a row with no graph."""
    name = row["graph"] if "graph" in row else Path(row["model_file"]).name.split(".tflite")[0].removesuffix(".json")
    return name and f"micro-{name}"


def _rows(source):
    return [
        Row(network, "int8", float(row["latency_ms"]), float(row.get("energy_mj") or 0) or None)
        for row in source
        if (network := network_of(row))
    ]


def _table(name, credit, date, rows, mhz, note=None, version=None):
    runtime = name.split("-")[-2]
    setup = {"threads": 1, "frequency_khz": round(1000 * float(mhz)), "runtime_version": version}
    table = table_of(name, (), credit, date, rows, note=note, **setup)
    return table._replace(kin=("micro cpu", runtime))


def _at_clock(table, mhz):
    """With no energies, which are those of one board."""
    khz = 1000 * mhz
    rows = [row._replace(ms=row.ms * table.setup.frequency_khz / khz, mj=None) for row in table.rows]
    return table._replace(rows=rows, setup=replace(table.setup, frequency_khz=khz))


def st():
    for (board,), source in grouped("stm32-zoo", "device").items():
        if board in _ST_BOARDS:
            name = f"{_ST_BOARDS[board]}-cubeai-cpu"
            table = _table(name, ST, "2024", _rows(source), source[0]["clock_mhz"], version="8.1.0")
            yield table._replace(is_shipped=len(table.rows) > 2)
        elif "MP157" in board:
            setup = {"threads": 2, "runtime_version": source[0]["runtime_version"]}
            yield table_of("stm32mp157-tflite-2threads", ("Cortex-A7",), ST, "2024", _rows(source), **setup)
    rows = rows_of(records("stm32n6/latency.csv.xz"))
    note = "with any ops that run on its CPU"
    yield table_of("stm32n6-stedgeai-npu", (), ST, "2026", rows, note=note, runtime_version="3.0.0")


def mlperf_tiny():
    """From release 8.1, STM32Cube.AI runs `vww` twice as fast as ST's own network of that shape, so it is left out."""
    every = records("mlperf-tiny/latency.csv.xz")
    for name, (submission, system) in _SUBMISSIONS.items():
        source = [row for row in every if row["round"] == submission and re.match(system, row["system"])]
        source = [row for row in source if row["submitter"] != "bosch"]
        version = re.fullmatch(r"X-CUBE-AI v(.+)", source[0]["runtime"])
        rows = _rows(row for row in source if not (version and row["model"] == "vww"))
        note = "with its matrix vector processor" if name.endswith("mvp") else None
        yield _table(
            name, MLPERF_TINY, _ROUND_YEARS[submission], rows, source[0]["clock_mhz"], note, version and version[1]
        )


def float_over_int8():
    """Of each network that one submitter timed in both."""
    times = defaultdict(dict)
    for row in records("mlperf-tiny/latency.csv.xz"):
        times[row["round"], row["submitter"], row["device"], row["model"]][row["precision"]] = float(row["latency_ms"])
    return [each["fp32"] / each["int8"] for each in times.values() if each.keys() >= {"fp32", "int8"}]


def tinyengine():
    for (runtime,), source in grouped("tinyengine", "runtime").items():
        if runtime in _H743_RUNTIMES:
            note = "with CMSIS-NN; " * (runtime == "cmsis-nn") + "the clock is assumed"
            version = source[0]["runtime_version"].removeprefix("v")
            name = f"stm32h743-{_H743_RUNTIMES[runtime]}-cpu"
            yield _table(name, TINYENGINE, "2023", _rows(source), _H743_MHZ, note, version)


def tinymaix():
    """A part that is not shipped only counts for its core."""
    for (part, core, mhz, note), source in grouped("tinymaix", "device", "chip", "clock_mhz", "note").items():
        rows = [row for row in _rows(source) if row.ms >= _ROUNDED_MS]
        if note == "need confirm" or not rows:
            continue
        if part in _TINYMAIX_PARTS:
            table = _table(f"{part.lower()}-tinymaix-cpu", TINYMAIX, "2023", rows, mhz)
            yield _at_clock(table, _RP2040_MHZ) if part == "RP2040" else table
        elif core in _TINYMAIX_CORES:
            table = _table(f"{_CORES[_TINYMAIX_CORES[core]][0]}-tinymaix-cpu", TINYMAIX, "2023", rows, mhz)
            yield table._replace(name=f"{part.lower()}-tinymaix-cpu", is_shipped=False)


def by_core(parts):
    """A network has a row for each part that ran it, so the errors include how those parts differ."""
    groups = defaultdict(list)
    for part in (each for each in parts if each.name.endswith("-cpu")):
        if (core := part.setup.cpu.removeprefix("1 x ")) in _CORES:
            groups[core, part.setup.runtime].append(part)
    for (core, runtime), group in groups.items():
        name, mhz = _CORES[core]
        rows = [row for part in group for row in _at_clock(part, mhz).rows]
        credit = " ".join(dict.fromkeys(part.credit for part in group))
        note = f"on {len(group)} part{'s' * (len(group) > 1)} with this core, scaled by the clock"
        yield _table(f"{name}-{runtime}-cpu", credit, max(part.date for part in group), rows, mhz, note)


def tables():
    parts = [table for source in (st, mlperf_tiny, tinyengine, tinymaix) for table in source()]
    build_graphs()
    return [*(each for each in parts if each.is_shipped), *by_core(parts)]
