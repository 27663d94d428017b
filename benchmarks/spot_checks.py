"""The shipped predictors against sources that no fit has seen. `catalogue.py` runs this too."""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts" / "catalogue"))
import networks
import recipes

import edgemeter

# By a source's device and runtime. Ultralytics runs TFLite on one thread, which is that interpreter's default.
PREDICTORS = {
    ("Raspberry Pi 5", "onnx"): "pi5-onnx-4threads",
    ("Raspberry Pi 5", "tflite"): "pi5-tflite-1thread",
    ("Raspberry Pi 5", "ncnn"): "pi5-ncnn-4threads",
    ("Raspberry Pi 4", "xnnpack"): "pi4-tflite-4threads",
    ("Jetson AGX Orin 64GB", "tensorrt"): "jetson-agx-orin-tensorrt-gpu",
    ("Jetson Orin Nano Super", "tensorrt"): "jetson-orin-nano-tensorrt-gpu",
    ("Jetson Nano", "tensorrt"): "jetson-nano-tensorrt-gpu",
    ("Jetson Nano", "pytorch"): "jetson-nano-pytorch-gpu",
}
_WITH_GRAPHS = ("yolo11n", "yolo11s", "yolo26n")


def network_of(row):
    if row["model"] in _WITH_GRAPHS:
        return f"ultralytics-{row['model']}-{row.get('source_input') or row['input_nchw'].rpartition('x')[2]}"
    recipe = recipes.Recipe.of(row) if row.get("arguments") is not None else None
    return recipe.name if recipe and recipes.build(recipe) is None else None


def cases():
    """A TensorRT predictor is for float16 engines, so float32 ones are left out."""
    for folder in ("boards", "xnnpack", "yolo26-power"):
        for row in networks.records(f"{folder}/latency.csv.xz"):
            name = PREDICTORS.get((row["device"], row["runtime"]))
            if name and (row["runtime"], row["precision"]) != ("tensorrt", "fp32") and (network := network_of(row)):
                yield name, network, "int8" if row["precision"] == "int8" else None, float(row["latency_ms"])


def covered():
    inside, errors = [], []
    for name, network, precision, ms in cases():
        found = edgemeter.predict(networks.graph(network), name, precision=precision)
        inside.append(found.low_ms <= ms <= found.high_ms)
        errors.append(found.latency_ms / ms - 1)
        interval = f"{found.low_ms:.3g} to {found.high_ms:.3g}" + ("" if inside[-1] else ", outside")
        print(f"  {name}, {network}, {precision or 'float'}: {errors[-1]:+.0%} of {ms:.3g} ms ({interval})")
    median = np.median(np.abs(errors))
    print(f"{len(inside)} rows of other sources: {np.mean(inside):.0%} inside, median error {median:.0%}")
    return float(np.mean(inside))


def memory():
    """Against NetsPresso's peaks. Its float16 files on a Pi hold a third copy of the weights, which no graph shows."""
    names = {"Raspberry Pi 5": "pi5-tflite-4threads", "Jetson Orin Nano": "jetson-orin-nano-tensorrt-gpu"}
    names |= {"Jetson AGX Orin": "jetson-agx-orin-tensorrt-gpu", "Jetson Nano": "jetson-nano-tensorrt-gpu"}
    ratios = defaultdict(list)
    for row in networks.records("netspresso/latency.csv.xz"):
        recipe = recipes.Recipe.of(row)
        peak = sum(float(row[column] or 0) for column in ("cpu_memory_mb", "gpu_memory_mb"))
        if row["device"] in names and peak and recipe and recipes.build(recipe) is None:
            precision = "int8" if row["precision"] == "int8" else None
            found = edgemeter.predict(networks.graph(recipe.name), names[row["device"]], precision=precision)
            ratios[row["device"]].append((found.memory_mb / peak, found.memory_low_mb <= peak <= found.memory_high_mb))
    for device, own in ratios.items():
        ratio, inside = np.array(own).T
        print(
            f"memory, {device}: {np.median(ratio):.2f} of the published peak; {inside.sum():.0f} of {len(own)} inside"
        )


if __name__ == "__main__":
    covered()
    memory()
