"""Build the shipped predictors of the simulated cores. Run `scripts/catalogue/refit.py` afterwards.

Needs the plug-in in plugins/simulator, and `python -m edgemeter_simulator`. The journals stay in build/simulated, so
a second run only fits again.
"""

import argparse
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import edgemeter

BUILT = Path(__file__).resolve().parents[1] / "build" / "simulated"
CORES = "cortex-a53", "cortex-a55", "cortex-a57", "cortex-a72", "cortex-a76", "cortex-a78"
RUNTIMES = {"ncnn": "ncnn", "onnx": "onnxruntime", "tflite": "litert"}  # by their names in a predictor's
BUDGET = "6m"


def build(name, folder=BUILT):
    core, runtime, _ = name.rsplit("-", 2)
    started = time.monotonic()
    path = folder / f"{name}.predictor"
    edgemeter.build(path, device=f"sim://{core}", runtime=RUNTIMES[runtime], budget=BUDGET, keep_journal=True)
    print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as cortex-a76-ncnn-1thread. Default: all")
    names = parser.parse_args().names or [f"{core}-{runtime}-1thread" for runtime in RUNTIMES for core in CORES]
    BUILT.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        list(pool.map(build, names))


if __name__ == "__main__":
    main()
