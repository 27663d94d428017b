"""The tables of boards, Jetsons and recent phones, most of which name their networks by a recipe."""

import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from statistics import median

import recipes
from networks import Row, Table, family_of, is_stored, records

from edgemeter import Setup
from edgemeter.records.hardware import known_hardware
from edgemeter.training.fit.table_fit import rules_for

DEEPLITE = "Latencies from Deeplite, github.com/Deeplite/deeplite-torch-zoo. Apache 2.0 licence."
MLPERF = "Latencies and energies from Krai's submissions to MLPerf Inference (MLCommons). Apache 2.0 licence."
NETSPRESSO = "Latencies from Nota, github.com/Nota-NetsPresso/netspresso-trainer. Apache 2.0 licence."
TORCH2TRT = "Latencies from NVIDIA, github.com/NVIDIA-AI-IOT/torch2trt. MIT licence."
ETBENCH = "Latencies from Yingkun Zhou, github.com/YingkunZhou/EdgeTransformerBench. Apache 2.0 licence."
MOBILENET_V4 = "Latencies from Qin et al., MobileNetV4 (ECCV 2024), retyped from a third party's copy. No licence."
IFORMER = "More from Zheng, iFormer, retyped likewise."
IPHONE_READMES = "Latencies from the authors of MobileOne and FastViT (Apple), RepViT and EfficientFormer (Snap)."
IPHONE_READMES += " Figures only, from code under four licences."
RDK = "Latencies from D-Robotics, github.com/D-Robotics/rdk_model_zoo. Apache 2.0 licence."

_RUNTIMES = {"tflite": "benchmark_model", "onnx": "onnxruntime"}  # by their names in a predictor's
_KINS = {"onnx": "onnxruntime"}
_PRECISIONS = {"int8": "int8", "uint8": "int8"}  # a float16 engine or file is priced from the float graph
_LARGEST_MB = 90  # of a timm network on the Jetson Nano. Larger ones may have swapped
_INFERRED = "the threads are inferred"
# Krai's latest round that has energy.
_MLPERF = {
    "Raspberry Pi 4 B": ("pi4", "v2.0", 4),
    "Khadas VIM4": ("vim4", "v3.0", 8),
    "Firefly RK3588S": ("rk3588s", "v3.0", 8),
    "Odroid N2+": ("odroid-n2", "v2.0", 6),
    "Jetson AGX Orin": ("jetson-agx-orin", "v2.1", 12),
    "Jetson AGX Xavier": ("jetson-agx-xavier", "v2.0", 8),
}
_ROUND_YEARS = {"v2.0": "2022", "v2.1": "2022", "v3.0": "2023"}
_PIS = {"Raspberry Pi 5": "pi5", "Raspberry Pi 4B": "pi4", "Raspberry Pi 3B PLUS": "pi3"}
_PIS |= {"Raspberry Pi Zero 2 W": "pi-zero2w"}
_JETSONS = {"Jetson Orin Nano": "jetson-orin-nano", "Jetson AGX Orin": "jetson-agx-orin", "Jetson Nano": "jetson-nano"}
_JETSONS |= {"Jetson NX": "jetson-xavier-nx", "Jetson TX2": "jetson-tx2", "Jetson Xavier": "jetson-agx-xavier"}
_PHONES = {"Pixel 4": "pixel4", "Pixel 6": "pixel6", "Pixel 7": "pixel7", "Pixel 8": "pixel8"}
_PHONES |= {"Galaxy S23": "galaxy-s23", "iPhone 13": "iphone13"}

_wanted = {}  # the recipes that the tables name, in order


def _rows(source):
    """Rows of one graph in one precision become their median."""
    twins = defaultdict(list)
    for row in source:
        if row["library"] == "deeplite-torch-zoo":
            network = f"yolobench-{row['constructor']}-{row['input_nchw'].rpartition('x')[2]}"
        elif recipe := recipes.Recipe.of(row):
            network = recipe.name
            _wanted[recipe] = None
        else:
            continue
        twins[network, _PRECISIONS.get(row["precision"])].append(row)
    return [Row(*key, _median(rows, "latency_ms"), _median(rows, "energy_mj")) for key, rows in twins.items()]


def _median(rows, column):
    values = [float(row[column]) for row in rows if row.get(column)]
    return median(values) if values else None


def _steady(rows):
    """Without both rows of a step where a larger input was timed as faster."""
    sizes = defaultdict(list)
    for row in rows:
        constructor, _, side = row.network.rpartition("-")
        sizes[constructor].append((int(side), row))
    steps = [(small, large) for own in sizes.values() for (_, small), (_, large) in pairwise(sorted(own))]
    erratic = {row for small, large in steps if large.ms < small.ms for row in (small, large)}
    return [row for row in rows if row not in erratic]


def _table(name, kin, credit, date, rows, *, note=None, **setup):
    device, runtime, unit = name.rsplit("-", 2)
    record = known_hardware()[device]
    processor = unit if unit in ("gpu", "npu") else "cpu"
    stated = Setup(
        device=device,
        product=record.product,
        cpu=record.cores if processor == "cpu" else record.chip,
        runtime=_RUNTIMES.get(runtime, runtime),
        delegate=None if setup.get("threads") else processor,
        ram_bytes=record.ram_bytes,
    )
    widest = f"{_KINS.get(runtime, runtime)} {processor}"
    stated = stated.updated(Setup(**setup))
    rows = [row._replace(rules=rules_for(stated)) for row in rows]
    return Table(name, stated, (widest, *kin), credit, date, rows, note, teaches_widest=False)


def _grouped(folder, *columns):
    groups = defaultdict(list)
    for row in records(f"{folder}/latency.csv.xz"):
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def deeplite():
    detectors = {column: _steady(_rows(rows)) for (column,), rows in _grouped("yolobench", "source_column").items()}
    classifiers = {
        unit: _rows(row for row in rows if row["match"] == "same" and float(row["source_size_mb"]) < _LARGEST_MB)
        for (device, unit), rows in _grouped("deeplite-timm", "device", "unit").items()
        if device == "Jetson Nano"
    }
    for name, kin, date, rows in (
        ("pi5-onnx-4threads", ("several cores",), "2024", detectors["pi5_ort_latency"]),
        ("pi4-onnx-4threads", ("several cores", "A72"), "2024", detectors["pi4_ort_latency"]),
        ("jetson-nano-onnx-4threads", ("several cores", "A72"), "2023", classifiers["cpu"]),
        ("pi4-tflite-4threads", ("Pi 4",), "2023", detectors["raspi4_tflite_latency"]),
    ):
        yield _table(name, kin, DEEPLITE, date, rows, note=_INFERRED, threads=4)
    rows = detectors["nano_gpu_latency"] + classifiers["gpu"]
    yield _table("jetson-nano-onnx-gpu", (), DEEPLITE, "2023", rows, note="in float32, with CUDA")


def mlperf():
    for (product, submitter, submission, backend), rows in _grouped(
        "mlperf-edge", "device", "submitter", "round", "backend"
    ).items():
        device, latest, cores = _MLPERF.get(product, (None, None, None))
        if submitter == "Krai" and submission == latest:
            unit = {"ruy": "ruy", "neon": "cpu", "opencl": "gpu"}[backend]
            is_gpu = unit == "gpu"
            yield _table(
                f"{device}-{rows[0]['runtime']}-{unit}",
                (backend,),
                MLPERF,
                _ROUND_YEARS[latest],
                _rows(rows),
                note="the 90th percentile of the runs" + ("" if is_gpu else f"; {_INFERRED}"),
                runtime_version=rows[0]["runtime_version"],
                threads=None if is_gpu else cores,
                delegate={"ruy": "none", "neon": "CpuAcc", "opencl": "GpuAcc"}[backend],
            )


def _converted_well(row):
    """The others' conversion from ONNX shows in their times: some are slower on a Pi 5 than on a Pi 4."""
    family = family_of(row.network)
    return family in ("resnet", "yolox") or (family == "mobilenet_v3" and not row.precision)


def netspresso_and_torch2trt():
    older = {key: _rows(rows) for key, rows in _grouped("torch2trt", "device", "runtime").items()}
    for (product, version), source in _grouped("netspresso", "device", "runtime_version").items():
        rows = _rows(source)
        if product in _PIS:
            # Its float speeds are above one core's peak, on the Pi 4 and on the Pi 5.
            name = f"{_PIS[product]}-tflite-4threads"
            rows = list(filter(_converted_well, rows))
            table = _table(name, ("Pis",), NETSPRESSO, "2024", rows, note=_INFERRED, threads=4)
            is_yolobenchs = name == "pi4-tflite-4threads"
            yield table._replace(name="pi4-tflite-netspresso", is_shipped=False) if is_yolobenchs else table
        elif product in _JETSONS:
            credit = NETSPRESSO
            if product == "Jetson Nano":  # the two sources agree within 5% on the networks that they share
                rows += older[product, "tensorrt"]
                credit += f" {TORCH2TRT}"
            kin = ("before tensor cores" if product in ("Jetson Nano", "Jetson TX2") else "tensor cores",)
            name = f"{_JETSONS[product]}-tensorrt-gpu"
            yield _table(name, kin, credit, "2024", rows, note="in float16", runtime_version=version)
    rows = older["Jetson Xavier", "tensorrt"]
    of_2019 = _table("jetson-agx-xavier-tensorrt-gpu", ("tensor cores",), TORCH2TRT, "2019", rows)
    yield of_2019._replace(name="jetson-agx-xavier-tensorrt2019-gpu", is_shipped=False)
    for product in ("Jetson Nano", "Jetson Xavier"):
        name = f"{_JETSONS[product]}-pytorch-gpu"
        yield _table(name, (), TORCH2TRT, "2019", older[product, "pytorch"], note="in float16")


def etbench():
    for (product, runtime, unit), rows in _grouped("etbench", "device", "runtime", "unit").items():
        device = "m1" if "M1" in product else "jetson-agx-orin"  # the only Orin with 12 cores
        name = f"{device}-{runtime.removesuffix('runtime')}-{'gpu' if unit == 'gpu' else '1thread'}"
        kin = () if unit == "gpu" else ("converted from PyTorch",)
        yield _table(name, kin, ETBENCH, "2023", _rows(rows), threads=None if unit == "gpu" else 1)


def recent_phones():
    """timm's FastViTs and larger MobileNetV4s are up to 11% larger than the papers'."""
    papers = _grouped("phone-papers", "device", "runtime", "unit")
    papers["iPhone 13", "coreml", "npu"] += papers.pop(("iPhone 13", "coreml", ""))
    for (product, runtime, unit), source in papers.items():
        # Converting a FastViT to TFLite made it many times slower.
        rows = [row for row in _rows(source) if runtime != "tflite" or family_of(row.network) != "fastvit"]
        name = f"{_PHONES[product]}-{runtime}-{ {'cpu': '1large', 'dsp': 'npu'}.get(unit, unit) }"
        credit = MOBILENET_V4 if runtime == "tflite" else f"{MOBILENET_V4} {IFORMER}"
        note = {"cpu": _INFERRED, "dsp": "on its Hexagon DSP"}.get(unit)
        yield _table(name, ("recent phones",), credit, "2024", rows, note=note, threads=1 if unit == "cpu" else None)
    a14 = [row for row in records("iphone-readmes/latency.csv.xz") if row["chip"] == "A14"]
    note = "three teams' figures; that they are the Neural Engine's is assumed"
    yield _table("iphone12-coreml-npu", ("recent phones",), IPHONE_READMES, "2023", _rows(a14), note=note)


def rdk():
    rows = _rows(row for row in records("rdk-x5/latency.csv.xz") if row["match"] == "same")
    yield _table("rdk-x5-bpu-npu", (), RDK, "2024", rows)


def _build_graphs():
    """The recipes that could not be built."""
    missing = [recipe for recipe in _wanted if not (is_stored(recipe.name) or recipes.is_built(recipe.name))]
    if not missing:
        return set()
    print(f"building {len(missing)} graphs in {recipes.CACHE}", file=sys.stderr)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ProcessPoolExecutor() as pool:
        causes = dict(zip(missing, pool.map(recipes.build, missing), strict=True))
    for recipe, cause in causes.items():
        if cause:
            print(f"left out {recipe.name}: {cause}", file=sys.stderr)
    return {recipe.name for recipe, cause in causes.items() if cause}


def tables():
    found = [*deeplite(), *mlperf(), *netspresso_and_torch2trt(), *etbench(), *recent_phones(), *rdk()]
    unbuilt = _build_graphs()
    return [each._replace(rows=[row for row in each.rows if row.network not in unbuilt]) for each in found]
