"""Fit the predictors that the package ships, from `../shared/data/nn-meter-bench`. Takes about ten minutes."""

import argparse
import sys
from pathlib import Path

from msgspec.structs import replace

import edgemeter
from edgemeter import Setup
from edgemeter.predicting.predictor import stored_of
from edgemeter.predictor.catalogue import SHIPPED
from edgemeter.predictor.file import SUFFIX, write_predictor
from edgemeter.training.fit.table_fit import fit_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))
import bench_data as data

CREDIT = (
    "Latencies from nn-Meter (Zhang, Han, Wei, Zheng, Cao, Yang and Liu, MobiSys 2021), github.com/microsoft/nn-Meter. "
    "Copyright (c) Microsoft Corporation, MIT licence. The networks' graphs were rebuilt from its generator."
)
ARM64_CREDIT = f"{CREDIT} Calibrated on 17 latencies that a user reported on nn-Meter's tracker."
SCOPE = "float CNNs on a runtime of 2019"

TFLITE = Setup(system="Android", runtime="benchmark_model", runtime_version="2.1")
PIXEL_4 = replace(TFLITE, device="Pixel 4", cpu="Cortex-A76 (Pixel 4)", delegate="none", threads=1, cpus=(4, 5, 6))
NOT_AARCH64 = (
    f"{data.CPU} models a benchmark binary that was not built for AArch64; "
    f"a 64-bit build is about 1.55 times faster, and {data.CPU}_arm64 models that"
)
GPU_TIME = (
    "dense layers are priced too low: they take almost no time in this GPU's data, "
    "probably because TFLite 2.1 left them to the CPU and they went uncounted"
)
SETUPS = {
    data.CPU: (replace(PIXEL_4, abi="arm32"), [NOT_AARCH64]),
    data.ADRENO_640: (replace(TFLITE, device="Adreno 640 (Mi 9)", delegate="gpu"), [GPU_TIME]),
    data.ADRENO_630: (replace(TFLITE, device="Adreno 630 (Pixel 3 XL)", delegate="gpu"), [GPU_TIME]),
    data.MYRIAD: (Setup(device="Myriad VPU (Movidius NCS2)", runtime="openvino", runtime_version="2019 R2"), []),
}


def save(name, stored):
    path = SHIPPED / f"{name}{SUFFIX}"
    write_predictor(path, replace(stored, seconds=None))
    print(f"{name}: {path.stat().st_size:,} bytes, {stored.validation.within_10:.1%} within 10%", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=data.ROOT / "build" / "benchmarks")
    work = parser.parse_args().work
    rows, lowered = data.latencies(), data.kernels(work)
    for device, (setup, notes) in SETUPS.items():
        stored = fit_table(data.timed(device, rows, lowered), setup)
        save(device, replace(stored, notes=(*stored.notes, *notes), scope=SCOPE, credit=CREDIT))
    arm64 = edgemeter.calibrate(
        SHIPPED / f"{data.CPU}{SUFFIX}",
        data.PIXEL4 / "arm64_build.csv",
        models_file=data.base_networks(work),
        setup=replace(PIXEL_4, abi="aarch64"),
    )
    save(f"{data.CPU}_arm64", replace(stored_of(arm64), credit=ARM64_CREDIT))


if __name__ == "__main__":
    main()
