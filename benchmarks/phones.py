"""Accuracy of `fit`, `calibrate` and the shipped predictors on nn-Meter's benchmark. Exits with 1 on a miss."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the processes share the cores

import argparse
import multiprocessing
import random
import sys
from pathlib import Path

import bench_data as data
import numpy as np

import edgemeter
from edgemeter import Predictor, Setup
from edgemeter.formats.table import read_table
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.training.fit.calibration import calibrate_stored
from edgemeter.training.fit.table_fit import fit_table

HELD_OUT_TARGETS = (0.994, 0.995, 0.995, 0.93)
FAMILY_TARGETS = (0.90, 0.85, 0.85, 0.55)
COVERAGE_TARGET = 0.85
DRAWS, JUDGED = 10, 1000  # for each calibration

shared = {}  # filled before the workers are forked
missed = []


def report(what, value, target=None):
    met = target is None or value >= target
    missed.extend([what] * (not met))
    print(
        f"{what}: {value:.2%}" + f" (target {(target or 0):.1%}{'' if met else ', MISSED'})" * bool(target), flush=True
    )


def is_held_out(name):
    return name[-1] in "38"


def fitted(device, left_out):
    timed = data.timed(device, shared["rows"], shared["kernels"])
    return fit_table([each for each in timed if not left_out(each.name)], Setup())


def judge(stored, device, graphs):
    """The shares within 10% and inside their interval, the median error, and the interval's median reach."""
    predictor, rows = Predictor(device, stored), shared["rows"]
    found = [
        (predictor.predict(graph), float(rows[graph.name][device])) for graph in graphs if rows[graph.name][device]
    ]
    errors = np.array([each.latency_ms / ms - 1 for each, ms in found])
    covered = np.mean([each.low_ms <= ms <= each.high_ms for each, ms in found])
    reach = np.median([(each.high_ms - each.low_ms) / 2 / each.latency_ms for each, _ in found])
    return np.mean(np.abs(errors) <= 0.1), covered, np.median(np.abs(errors)), reach


def held_out_job(device):
    stored = fitted(device, is_held_out)
    return stored, judge(stored, device, map(shared["graph"], filter(is_held_out, shared["rows"])))


def family_job(family):
    names = {name for name, row in shared["rows"].items() if row["family"] == family}
    graphs = [shared["graph"](name) for name in sorted(names)]
    measured = [device for device in data.DEVICES if any(shared["rows"][name][device] for name in names)]
    return {device: judge(fitted(device, names.__contains__), device, graphs) for device in measured}


def calibration_job(job):
    """Neither the source nor the calibration has seen the judged networks."""
    stored, device, count = job
    timed = [each for each in data.timed(device, shared["rows"], shared["kernels"]) if is_held_out(each.name)]
    shares = []
    for seed in range(DRAWS):
        drawn = random.Random(seed).sample(timed, count + JUDGED)
        cost_models = CostModels(calibrate_stored("source", stored, drawn[:count], Setup()))
        errors = [estimate_known(cost_models, each.kernels.rows()).total_ms / each.ms - 1 for each in drawn[count:]]
        shares.append(np.mean(np.abs(errors) <= 0.1))
    return shares


def held_out_and_calibration(pool):
    results = dict(zip(data.DEVICES, pool.map(held_out_job, data.DEVICES), strict=True))
    for (device, (_, (share, covered, median, reach))), target in zip(results.items(), HELD_OUT_TARGETS, strict=True):
        report(f"held out, {device}", share, target)
        print(f"  median error {median:.1%}, {covered:.1%} inside ±{reach:.1%}")
    cases = [(data.ADRENO_640, data.ADRENO_630, 20, 0.9), *((data.CPU, data.ADRENO_640, n, None) for n in (5, 20, 100))]
    jobs = [(results[source][0], device, count) for source, device, count, _ in cases]
    for (source, device, count, target), shares in zip(cases, pool.map(calibration_job, jobs, 1), strict=True):
        report(f"{source} calibrated to {device} with {count}", np.mean(shares), target)
        print(f"  worst of {DRAWS} draws {min(shares):.1%}")


def families(pool):
    names, results = sorted({row["family"] for row in shared["rows"].values()}), []
    for family, found in zip(names, pool.imap(family_job, names), strict=True):
        cells = (f"{s:.0%} ({covered:.0%} in ±{reach:.0%})" for s, covered, _, reach in found.values())
        print(f"  {family:14}", *cells, sep="   ", flush=True)
        results.append(found)
    for device, target in zip(data.DEVICES, FAMILY_TARGETS, strict=True):
        share, covered, median, reach = np.mean([found[device] for found in results if device in found], axis=0)
        report(f"family left out, {device}", share, target)
        report(f"  median error {median:.1%}, inside ±{reach:.1%}", covered, COVERAGE_TARGET)


def pixel4(work):
    base = data.base_networks(work)
    found = edgemeter.evaluate(data.CPU, data.PIXEL4 / "arm32_build.csv", models_file=base)
    report(f"{found.count} base networks, 32-bit build", found.within_10, 16 / 17)
    print(f"  median error {found.median_error:.1%}, worst {max((abs(m.error), m.model) for m in found.models)}")
    rows, errors = read_table(data.PIXEL4 / "arm64_build.csv"), []

    def table(chosen):
        (work / "table.csv").write_text("model,latency_ms\n" + "".join(f"{r.model},{r.latency_ms}\n" for r in chosen))
        return work / "table.csv"

    for row in rows:
        predictor = edgemeter.calibrate(data.CPU, table(each for each in rows if each != row), models_file=base)
        errors.append(edgemeter.evaluate(predictor, table([row]), models_file=base).median_error)
    report(f"{len(rows)} base networks, 64-bit build, each left out", np.mean(np.array(errors) <= 0.1), 16 / 17)
    print(f"  median error {np.median(errors):.1%}, worst {max(errors):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("pixel4", "held-out", "families"), action="append")
    parser.add_argument("--work", type=Path, default=data.ROOT / "build" / "benchmarks")
    options = parser.parse_args()
    parts = options.only or ["pixel4", "held-out", "families"]
    if "pixel4" in parts:
        pixel4(options.work)
    if set(parts) - {"pixel4"}:
        shared.update(rows=data.latencies(), kernels=data.kernels(options.work), graph=data.graphs(options.work))
        with multiprocessing.get_context("fork").Pool() as pool:
            if "held-out" in parts:
                held_out_and_calibration(pool)
            if "families" in parts:
                families(pool)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
