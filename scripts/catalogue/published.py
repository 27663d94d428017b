"""The published tables in `../shared/data`, each as one target with its networks' kernels."""

import ast
import csv
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import median

import micro_tables
import numpy as np
import recipe_rows
import recipe_tables
from networks import Row, Table, family_of, graph, is_stored, pooled, records
from recipes import Recipe

from edgemeter import Setup
from edgemeter.formats.writing import new_builder
from edgemeter.graph.counts import parameters
from edgemeter.lowering.kernels import lower
from edgemeter.records.hardware import known_hardware
from edgemeter.training.fit.dataset import Kernels
from edgemeter.training.fit.table_fit import MIN_NETWORKS, rules_for

QED = (
    "Latencies from Li, Paolieri and Golubchik, A Benchmark for ML Inference Latency on Mobile Devices (EdgeSys 2024), "
    "github.com/qed-usc/mobile-ml-benchmark. MIT licence."
)
QAI = "Latencies from Qualcomm Technologies, github.com/qualcomm/ai-hub-models v0.47.0. BSD 3-Clause licence."
NCNN = "Latencies from Tencent and ncnn's contributors, github.com/Tencent/ncnn. BSD 3-Clause licence."

# Each phone's name, and the cores of its clusters.
PHONES = {
    "pixel4": ("Google Pixel 4", {"large": "Cortex-A76", "med": "Cortex-A76", "small": "Cortex-A55"}, "Adreno 640"),
    "mi8se": ("Xiaomi Mi 8 SE", {"large": "Cortex-A75", "small": "Cortex-A55"}, "Adreno 616"),
    "onefusion": ("Motorola One Fusion", {"large": "Cortex-A75", "small": "Cortex-A55"}, "Adreno 616"),
    "a03s": ("Samsung Galaxy A03s", {"large": "Cortex-A53", "small": "Cortex-A53"}, "PowerVR GE8320"),
    "iphonexs": ("Apple iPhone XS", {"large": "Vortex", "small": "Tempest"}, "Apple GPU"),
    "iphone7": ("Apple iPhone 7", {"large": "Hurricane"}, "Apple GPU"),
}
# Its published graph has Gemm layers. Until 2026 they were InnerProduct, which is other code, and the runs are older.
_CHANGED_SINCE = "vision_transformer"
_SIZE_TOLERANCE = 0.06  # the source counts an export, which has constants beside the weights
_STALL = 3  # times as long
_LAYER_KEYS = ("Input_shape", "Input_channel", "Output_shape", "Stride", "Kernel", "Filter", "Group")


def _recipes(folder):
    """Each model's graph, where it has one that is the network that was timed."""
    named = {
        row["model"]: f"{row['library']}-{row['constructor']}-{row['input_nchw'].rpartition('x')[2]}"
        for row in records(f"{folder}/models.csv")
        if row["match"] != "differs"
    }
    return {model: name for model, name in named.items() if is_stored(name)}


def phones():
    recipes, grouped = _recipes("qed-usc"), defaultdict(list)
    for row in records("qed-usc/latency.csv.xz"):
        if row["model"] in recipes:
            grouped[row["device"], row["runtime"].removesuffix("-mobile"), row["unit"]].append(row)
    for (device, runtime, unit), rows in grouped.items():
        product, cores, gpu = PHONES[device]
        versions = sorted({row["runtime_version"] for row in rows})
        core = gpu if unit == "gpu" else cores[re.search("[a-z]+", unit)[0]]
        threads = None if unit == "gpu" else int(rows[0]["threads"])
        setup = Setup(
            device=device,
            product=product,
            cpu=f"{rows[0]['soc']}, {core}",
            system="iOS" if device.startswith("iphone") else "Android",
            runtime="benchmark_model" if runtime == "tflite" else "pytorch-mobile",
            runtime_version=" and ".join(versions),
            delegate=None if threads else "gpu",
            threads=threads,
            ram_bytes=known_hardware()[device].ram_bytes,
        )
        width = "one core" if threads == 1 else "several cores"
        kin = (f"{runtime} gpu", core) if unit == "gpu" else (f"{runtime} cpu", width, core)
        note = f"its CNNs ran on TFLite {versions[0]}, and its transformers on {versions[-1]}" if versions[1:] else None
        found = [
            Row(recipes[row["model"]], "int8" if row["precision"] == "int8" else None, float(row["latency_ms"]))
            for row in rows
        ]
        yield Table(f"{device}-{runtime}-{unit}", setup, kin, QED, "2024", found, note)


def _more_of_qualcomms():
    """Its text, segmentation and detection models."""
    found = {}
    for row in records("qai-hub-more/models.csv"):
        constructor = row["model"] if row["library"] == "transformers" else row["constructor"].replace("-", "_")
        if recipe := Recipe.of(row | {"constructor": constructor, "arguments": "", "input_nchw": row["source_input"]}):
            found[row["model"]] = recipe_rows.wanted(recipe), row
    recipe_rows.build_graphs()
    return {model: name for model, (name, row) in found.items() if _has_listed_size(name, row)}


def _has_listed_size(network, row):
    """One figure is known to be wrong."""
    listed = float(row["source_parameters"].removesuffix("M")) * 1e6
    return "wrong" in row["note"] or abs(parameters(graph(network)) / listed - 1) < _SIZE_TOLERANCE


def qualcomm():
    """Only rows that ran on one unit alone. The SA7255P's are copies of the QCS8275's."""
    recipes, grouped = _recipes("qai-hub") | _more_of_qualcomms(), defaultdict(list)
    precisions = {"float": None, "w8a8": "int8", "w8a16": "int16"}
    for row in records("qai-hub/latency.csv.xz"):
        is_whole = row["unit"] != "gpu" and row[f"layers_{row['unit']}"] == row["layers_total"]
        if is_whole and row["model"] in recipes and row["precision"] in precisions and "SA7255P" not in row["device"]:
            grouped[row["device"], row["runtime"].removesuffix("_dlc"), row["unit"]].append(row)
    for (product, runtime, unit), rows in grouped.items():
        device = "-".join(re.sub(r"Samsung|Snapdragon|CRD|QRD|[()]", "", product).lower().split())
        found = [Row(recipes[row["model"]], precisions[row["precision"]], float(row["latency_ms"])) for row in rows]
        if unit == "cpu":
            if runtime == "onnx" and len(found := [row for row in found if row.precision == "int8"]) >= MIN_NETWORKS:
                note = "the threads are not stated"
                yield recipe_rows.table_of(f"{device}-onnx-cpu", ("Qualcomm",), QAI, "2026-02", found, note=note)
            continue
        chip = rows[0]["chipset"].removeprefix("qualcomm-")
        version = re.search(r"qairt=([0-9]+\.[0-9]+)", rows[0]["tool_version"])
        setup = Setup(
            device=device,
            product=product,
            cpu=f"{chip}, Hexagon NPU",
            system=rows[0]["os"],
            runtime={"tflite": "benchmark_model", "onnx": "onnxruntime"}.get(runtime, runtime),
            runtime_version=version and f"with QAIRT {version[1]}",
            delegate="npu",
            ram_bytes=known_hardware()[device].ram_bytes,
        )
        found = [row._replace(rules=rules_for(setup)) for row in found]
        yield Table(f"{device}-{runtime}-npu", setup, ("hexagon npu", runtime), QAI, "2026-02", found)


def boards():
    """A device's first run on each number of threads, up to 8, and on its GPU."""
    with open(Path(__file__).with_name("ncnn_devices.tsv"), newline="") as file:
        devices = {row["section"]: row for row in csv.DictReader(file, delimiter="\t")}
    runs, names = defaultdict(list), set()
    for row in records("ncnn-benchmark/latency.csv.xz"):
        if row["section"] in devices and row["has_graph"] == "1" and row["model"] != _CHANGED_SINCE:
            runs[row["run"]].append(row)
    for first, *_ in runs.values():
        device, threads = devices[first["section"]], int(first["num_threads"])
        on_gpu = first["gpu_device"] != "-1" and device["gpu"] != "-"  # a build with no Vulkan echoes it all the same
        unit = "gpu" if on_gpu else f"{threads}thread{'s' * (threads > 1)}"
        name = f"{device['name']}-ncnn-{unit}"
        if name in names or (not on_gpu and (threads > 8 or first["powersave"] == "1")):
            continue
        names.add(name)
        hardware = known_hardware()[device["name"]]
        setup = Setup(
            device=device["name"],
            product=hardware.product,
            cpu=device["gpu" if on_gpu else "cpu"],
            runtime="ncnn",
            delegate="vulkan" if on_gpu else "none",
            threads=None if on_gpu else threads,
            ram_bytes=hardware.ram_bytes,
        )
        width = "one core" if threads == 1 else "several cores"
        found = [Row(row["model"], None, float(row["avg_ms"])) for row in runs[first["run"]]]
        found = [row for row in found if not (on_gpu and row.network.endswith("int8"))]  # those run on the CPU
        yield Table(
            name, setup, ("ncnn gpu",) if on_gpu else ("ncnn cpu", device["core"], width), NCNN, "2019 to 2025", found
        )


@cache
def gpu_kernels():
    """Each distinct layer that TFLite's GPU profile lists: the families that have it, its kernel, and ms by phone."""
    recipes, families, times = _recipes("qed-usc"), defaultdict(set), defaultdict(lambda: defaultdict(list))
    for row in records("qed-usc/tflite_gpu_ops.csv.xz"):
        given = ast.literal_eval(row["feature"])
        if row["operation"] not in ("CONCATENATION", "FULLY_CONNECTED"):  # their sizes are not all given
            layer = row["operation"], *(int(given[key]) if given[key] != "-" else 1 for key in _LAYER_KEYS)
            families[layer].add(family_of(recipes[row["model"]]))
            for phone in (each for each in PHONES if float(row.get(f"{each}_us") or 0) > 0):
                times[layer][phone].append(float(row[f"{phone}_us"]) / 1000)
    return [
        (families[layer], _kernel(*layer), {phone: median(each) for phone, each in times[layer].items()})
        for layer in families
    ]


def _kernel(operation, side, channels, result, stride, size, count, groups):
    net = new_builder("tflite")
    x, same = net.input((1, side, side, channels)), -(-side // stride) == result
    if operation == "MEAN":
        net.global_pool(x)
    elif "POOL" in operation:
        net.pool(x, operation.lower().removesuffix("_2d"), size, stride, same=same)
    elif "DEPTHWISE" in operation:
        net.depthwise(x, size, stride, same=same)
    else:
        net.conv(x, count, size, stride, groups=groups, same=same)
    return Kernels.of([lower(net.graph(), frozenset()).kernels[0].row()])


def _without_stalls(tables):
    """Without the rows that took several times as long as on the other chips of their runtime, at each one's pace."""
    found = []
    for table in tables:
        if table.kin[0] == "hexagon npu":
            alike = [each for each in tables if each.kin == table.kin]
            typical = {row[:2]: row.ms for row in pooled(alike, np.nanmedian)}
            ratios = [row.ms / typical[row[:2]] for row in table.rows]
            most = _STALL * median(ratios)
            table = table._replace(rows=[row for row, ratio in zip(table.rows, ratios, strict=True) if ratio < most])
        found.append(table)
    return found


@cache
def tables():
    found = (*phones(), *_without_stalls(list(qualcomm())), *boards(), *recipe_tables.tables(), *micro_tables.tables())
    return [each._replace(rows=[row for row in each.rows if row.kernels]) for each in found]


def table_named(name):
    return next(table for table in tables() if table.name == name)
