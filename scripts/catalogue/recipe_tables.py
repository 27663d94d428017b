"""The tables of boards, Jetsons and recent phones, most of which name their networks by a recipe."""

from networks import family_of, records
from recipe_rows import build_graphs, grouped, rows_of, steady, table_of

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
RENESAS = "Latencies from Renesas, github.com/renesas-rz/rzv_drp-ai_tvm. Apache 2.0 licence."
CTUNING = "Latencies from cTuning's submissions to MLPerf Inference (MLCommons). Apache 2.0 licence."
PYTORCH = "Latencies from Tristan Rice, github.com/pytorch/tutorials, retyped. BSD 3-Clause licence."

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


def deeplite():
    detectors = {column: steady(rows_of(rows)) for (column,), rows in grouped("yolobench", "source_column").items()}
    classifiers = {
        unit: rows_of(row for row in rows if row["match"] == "same" and float(row["source_size_mb"]) < _LARGEST_MB)
        for (unit,), rows in grouped("deeplite-timm", "unit").items()
    }
    for name, kin, date, rows in (
        ("pi5-onnx-4threads", ("several cores",), "2024", detectors["pi5_ort_latency"]),
        ("pi4-onnx-4threads", ("several cores", "A72"), "2024", detectors["pi4_ort_latency"]),
        ("jetson-nano-onnx-4threads", ("several cores", "A72"), "2023", classifiers["cpu"]),
        ("pi4-tflite-4threads", ("Pi 4",), "2023", detectors["raspi4_tflite_latency"]),
    ):
        yield table_of(name, kin, DEEPLITE, date, rows, note=_INFERRED, threads=4)
    rows = detectors["nano_gpu_latency"] + classifiers["gpu"]
    yield table_of("jetson-nano-onnx-gpu", (), DEEPLITE, "2023", rows, note="in float32, with CUDA")
    rows = detectors["vim3_latency"] + classifiers["npu"]
    yield table_of("vim3-vivante-npu", (), DEEPLITE, "2023", rows, note="quantized to 16 bits")


def mlperf():
    for (product, submitter, submission, backend), rows in grouped(
        "mlperf-edge", "device", "submitter", "round", "backend"
    ).items():
        device, latest, cores = _MLPERF.get(product, (None, None, None))
        if submitter == "Krai" and submission == latest:
            unit = {"ruy": "ruy", "neon": "cpu", "opencl": "gpu"}[backend]
            is_gpu = unit == "gpu"
            yield table_of(
                f"{device}-{rows[0]['runtime']}-{unit}",
                (backend,),
                MLPERF,
                _ROUND_YEARS[latest],
                rows_of(rows),
                note="the 90th percentile of the runs" + ("" if is_gpu else f"; {_INFERRED}"),
                runtime_version=rows[0]["runtime_version"],
                threads=None if is_gpu else cores,
                delegate={"ruy": "none", "neon": "CpuAcc", "opencl": "GpuAcc"}[backend],
            )


def ctuning():
    """Its float TFLite is three times slower than Krai's on the same boards, so it presumably ran on one core."""
    systems = grouped("mlperf-edge", "device", "round", "runtime", "runtime_version")
    note = "the 90th percentile of the runs"
    for product, device in (("MacBook Pro M1 Pro", "m1pro"), ("TRIGKEY mini PC", "ryzen-5560u")):
        rows = rows_of(systems[product, "v4.0", "tflite", "master"])
        name = f"{device}-tflite-1thread"
        yield table_of(name, ("cTuning",), CTUNING, "2024", rows, note=f"{note}; {_INFERRED}", threads=1)
    rows = rows_of(systems["MacBook Pro M1 Pro", "v4.0", "armnn", "23.11"])
    yield table_of("m1pro-armnn-cpu", ("cTuning",), CTUNING, "2024", rows, note=note, delegate="CpuAcc")


def _converted_well(row):
    """The others' conversion from ONNX shows in their times: some are slower on a Pi 5 than on a Pi 4."""
    family = family_of(row.network)
    return family in ("resnet", "yolox") or (family == "mobilenet_v3" and not row.precision)


def netspresso_and_torch2trt():
    older = {key: rows_of(rows) for key, rows in grouped("torch2trt", "device", "runtime").items()}
    for (product, version), source in grouped("netspresso", "device", "runtime_version").items():
        rows = rows_of(source)
        if product in _PIS:
            # Its float speeds are above one core's peak, on the Pi 4 and on the Pi 5.
            name = f"{_PIS[product]}-tflite-4threads"
            rows = list(filter(_converted_well, rows))
            table = table_of(name, ("Pis",), NETSPRESSO, "2024", rows, note=_INFERRED, threads=4)
            is_yolobenchs = name == "pi4-tflite-4threads"
            yield table._replace(name="pi4-tflite-netspresso", is_shipped=False) if is_yolobenchs else table
        elif product in _JETSONS:
            credit = NETSPRESSO
            if product == "Jetson Nano":  # the two sources agree within 5% on the networks that they share
                rows += older[product, "tensorrt"]
                credit += f" {TORCH2TRT}"
            kin = ("before tensor cores" if product in ("Jetson Nano", "Jetson TX2") else "tensor cores",)
            name = f"{_JETSONS[product]}-tensorrt-gpu"
            yield table_of(name, kin, credit, "2024", rows, note="in float16", runtime_version=version)
    rows = older["Jetson Xavier", "tensorrt"]
    of_2019 = table_of("jetson-agx-xavier-tensorrt-gpu", ("tensor cores",), TORCH2TRT, "2019", rows)
    yield of_2019._replace(name="jetson-agx-xavier-tensorrt2019-gpu", is_shipped=False)
    for product in ("Jetson Nano", "Jetson Xavier"):
        name = f"{_JETSONS[product]}-pytorch-gpu"
        yield table_of(name, (), TORCH2TRT, "2019", older[product, "pytorch"], note="in float16")


def etbench():
    for (product, runtime, unit), rows in grouped("etbench", "device", "runtime", "unit").items():
        device = "m1" if "M1" in product else "jetson-agx-orin"  # the only Orin with 12 cores
        name = f"{device}-{runtime.removesuffix('runtime')}-{'gpu' if unit == 'gpu' else '1thread'}"
        kin = () if unit == "gpu" else ("converted from PyTorch",)
        yield table_of(name, kin, ETBENCH, "2023", rows_of(rows), threads=None if unit == "gpu" else 1)


def recent_phones():
    """timm's FastViTs and larger MobileNetV4s are up to 11% larger than the papers'."""
    papers = grouped("phone-papers", "device", "runtime", "unit")
    papers["iPhone 13", "coreml", "npu"] += papers.pop(("iPhone 13", "coreml", ""))
    for (product, runtime, unit), source in papers.items():
        # Converting a FastViT to TFLite made it many times slower.
        rows = [row for row in rows_of(source) if runtime != "tflite" or family_of(row.network) != "fastvit"]
        name = f"{_PHONES[product]}-{runtime}-{ {'cpu': '1large', 'dsp': 'npu'}.get(unit, unit) }"
        credit = MOBILENET_V4 if runtime == "tflite" else f"{MOBILENET_V4} {IFORMER}"
        note = {"cpu": _INFERRED, "dsp": "on its Hexagon DSP"}.get(unit)
        yield table_of(name, ("recent phones",), credit, "2024", rows, note=note, threads=1 if unit == "cpu" else None)
    a14 = [row for row in records("iphone-readmes/latency.csv.xz") if row["chip"] == "A14"]
    note = "three teams' figures; that they are the Neural Engine's is assumed"
    yield table_of("iphone12-coreml-npu", ("recent phones",), IPHONE_READMES, "2023", rows_of(a14), note=note)


def pytorch_on_pi4():
    rows = rows_of(records("pytorch-pi4/latency.csv.xz"))
    yield table_of("pi4-pytorch-4threads", ("QNNPACK",), PYTORCH, "2022", rows, note="with QNNPACK", threads=4)


def renesas():
    for (product,), source in grouped("renesas-drpai", "device").items():
        name = f"{product.lower().replace('/', '-')}-drpai-npu"
        rows = rows_of(row for row in source if len(set(row["input_nchw"].split("x")[2:])) == 1)
        kin = ("DRP-AI3" if product == "RZ/V2H" else "DRP-AI",)
        yield table_of(name, kin, RENESAS, "2025", rows, note="with the ops that fall back to its CPU")


def rdk():
    rows = rows_of(row for row in records("rdk-x5/latency.csv.xz") if row["match"] == "same")
    yield table_of("rdk-x5-bpu-npu", (), RDK, "2024", rows)


def tables():
    boards = deeplite, mlperf, ctuning, netspresso_and_torch2trt, etbench, pytorch_on_pi4, renesas, rdk
    found = [table for source in (*boards, recent_phones) for table in source()]
    unbuilt = build_graphs()
    return [each._replace(rows=[row for row in each.rows if row.network not in unbuilt]) for each in found]
