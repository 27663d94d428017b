"""The catalogue's accuracy with each family left out on all devices, calibration from it, and what it costs.

The first part reads what `scripts/catalogue/refit.py` left in build/benchmarks, so run that first.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts" / "catalogue"))
import kin
import micro_memory
import networks
import published
import recipe_tables
import refit
import spot_checks
from intervals import Intervals

import edgemeter
from edgemeter.graph.counts import multiply_adds
from edgemeter.predicting.predictor import stored_of
from edgemeter.predictor.catalogue import catalogue_paths
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.records.quantities import Estimate
from edgemeter.records.results.evaluation import Z90
from edgemeter.records.runtimes import is_microcontroller
from edgemeter.training.fit.calibration import calibrate_from_kin
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.energy_fit import fit_energy
from edgemeter.training.fit.holdout import Timed
from edgemeter.training.fit.prior import load_prior
from edgemeter.training.fit.solver import fit

WITHIN_10 = {"one core, float": 0.9, "one core, int8": 0.8, "several cores": 0.8, "GPUs": 0.8}
MEDIAN_ERROR = {"NPUs": 0.15, "ncnn boards": 0.10, "YOLOBench": 0.04, "TensorRT": 0.15, "recent phones": 0.15}
MEDIAN_ERROR |= {"the Jetson Nano's CPU": 0.06, "the Jetson Nano's GPU": 0.12}
MEDIAN_ERROR |= {"MLPerf's boards": 0.10, "MLPerf's energy": 0.12}
MEDIAN_ERROR |= {"the STM32H747": 0.10, "the STM32N6": 0.30}
RAM_WITHIN_15 = 0.8
CALIBRATED = {"cores": 0.7, "GPU": 0.5}
COVERED = (0.80, 0.97)
missed = []


def newer_group(table, row):
    if table.setup.device in ("stm32h747", "stm32n6", "stm32mp157"):
        return f"the {table.setup.device.upper()}"
    if is_microcontroller(table.setup):
        return "microcontrollers' cores" if table.setup.device.startswith("cortex-m") else "other microcontrollers"
    if table.setup.delegate == "npu" and "recent phones" not in table.kin:
        return "other NPUs"
    if row.network.startswith("yolobench-"):
        return "YOLOBench"
    if table.credit == recipe_tables.DEEPLITE:
        return f"the Jetson Nano's {table.kin[0].split()[1].upper()}"
    if table.credit == recipe_tables.MLPERF:
        return "MLPerf's boards"
    if table.setup.runtime == "tensorrt":
        return "TensorRT"
    return "recent phones" if "recent phones" in table.kin else "other boards"


def group_of(table, row):
    runtime, processor = table.kin[0].split()
    if not table.teaches_widest:
        group = newer_group(table, row)
    elif runtime == "ncnn":
        group = "ncnn boards" if processor == "cpu" else "ncnn GPUs"
    elif processor != "cpu":
        group = f"{processor.upper()}s"
    else:
        group = "several cores" if table.setup.threads > 1 else f"one core, {row.precision or 'float'}"
    return f"transformers: {group}" if row.family in networks.TRANSFORMERS else group


@cache
def macs(network):
    return multiply_adds(networks.graph(network))


def by_multiply_adds(table):
    """At the median rate of the other families, in the same precision."""
    rates = [
        (row.family, (row.precision, row.network.endswith("int8")), row.ms / macs(row.network)) for row in table.rows
    ]
    return [
        macs(row.network) * np.median([r for f, p, r in rates if f != family and p == precision] or [np.nan])
        for row, (family, precision, _) in zip(table.rows, rates, strict=True)
    ]


def alone(table):
    """With the prior that `fit` has when it knows no kin."""
    data = Dataset([row.kernels for row in table.rows], [row.ms for row in table.rows])
    prior, families = load_prior("networks", data.members), np.array([row.family for row in table.rows])
    found = np.zeros(len(families))
    for family in set(families):
        found[families == family] = fit(data.only(np.flatnonzero(families != family)), prior).ms[families == family]
    return found


def scores(errors):
    errors = np.abs(np.array(errors)[~np.isnan(errors)])
    return (np.mean(errors <= 0.1), np.median(errors)) if len(errors) else (np.nan, np.nan)


def add_energy(errors, table, row, found, rough_ms):
    """At the power of the other families."""
    others = [Timed("", each.kernels, each.ms, each.mj) for each in table.rows if each.family != row.family]
    time = Estimate(found.latency_ms, found.low_ms, found.high_ms)
    energy = fit_energy(others).estimate(time, float(bool(row.precision)))
    errors["catalogue"].append(energy.value / row.mj - 1)
    errors["multiply-adds"].append(energy.value / time.value * rough_ms / row.mj - 1)
    errors["covered"].append(energy.low <= row.mj <= energy.high)


def left_out(tables, pool, every):
    intervals, errors = Intervals(json.loads(refit.LEFT_OUT.read_text())), defaultdict(lambda: defaultdict(list))
    older = [each for each in tables if each.teaches_widest]
    sample = [each for first in {t.kin[0] for t in older} for each in [t for t in older if t.kin[0] == first][::every]]
    fitted_alone = dict(zip((each.name for each in sample), pool.map(alone, sample), strict=True))
    for table in tables:
        rough = by_multiply_adds(table)
        places = {id(row): index for index, row in enumerate(table.rows)}
        for row, found in intervals.comparisons(table):
            index = places[id(row)]
            if row.mj:
                source = "MLPerf Tiny's" if is_microcontroller(table.setup) else "MLPerf's"
                add_energy(errors[f"{source} energy"], table, row, found, rough[index])
            own = errors[group_of(table, row)]
            own["catalogue"].append(found.latency_ms / row.ms - 1)
            own["multiply-adds"].append(rough[index] / row.ms - 1)
            own["covered"].append(found.low_ms <= row.ms <= found.high_ms)
            if table.name in fitted_alone:
                own["sample"].append(own["catalogue"][-1])
                own["sample, alone"].append(fitted_alone[table.name][index] / row.ms - 1)
    print(f"{len(tables)} tables, of which {len(sample)} are the sample. Within 10%, and median error:")
    for group, own in sorted(errors.items()):
        covered = np.mean(own.pop("covered"))
        figures = "; ".join("{} {:.0%}, {:.1%}".format(name, *scores(each)) for name, each in own.items())
        print(f"  {group} ({len(own['catalogue'])} rows): {figures}; {covered:.0%} covered")
        within, median = scores(own["catalogue"])
        if within < WITHIN_10.get(group, 0) or median > MEDIAN_ERROR.get(group, np.inf):
            missed.append(group)
        if (group in WITHIN_10 or group in MEDIAN_ERROR) and not COVERED[0] <= covered <= COVERED[1]:
            missed.append(f"intervals of {group}")


def activation_ram():
    """Of the STM32H747's networks, from a fit to ST's other families."""
    rows, expected = micro_memory.activations(device="STM32H747I-DISCO")
    errors = np.abs(micro_memory.left_out_mb(rows, expected) / [row.mb for row in rows] - 1)
    share = np.mean(errors <= 0.15)
    print(
        f"the STM32H747's activations ({len(rows)} rows): {share:.0%} within 15%, median error {np.median(errors):.1%}"
    )
    missed.extend(["activation RAM"] * bool(share < RAM_WITHIN_15))


def calibrated(phone):
    """The phones are fitted again without this one. Then each of its tables gives five float CNNs, three times."""
    tables = [each for each in published.tables() if each.credit == published.QED]
    others = [each for each in tables if each.setup.device != phone]
    fits, _ = kin.fit_kin(others)
    catalogue = {each.name: refit.predictor(each, fits[each.name]) for each in others}
    errors, draw = defaultdict(list), np.random.default_rng(0)
    for table in (each for each in tables if each.setup.device == phone):
        rows = [row for row in table.rows if not row.precision and row.family not in networks.TRANSFORMERS]
        for _ in range(3 if rows else 0):
            chosen = [rows[index] for index in draw.permutation(len(rows))]
            timed = [Timed(row.network, row.kernels, row.ms) for row in chosen]
            models = CostModels(calibrate_from_kin(catalogue, timed[:5], table.setup))
            own = errors["cores" if table.setup.threads else "GPU"]
            own += (estimate_known(models, each.kernels.rows()).total_ms / each.ms - 1 for each in timed[5:])
    return errors


def calibration(pool):
    errors = defaultdict(list)
    for phone, found in zip(published.PHONES, pool.map(calibrated, published.PHONES), strict=True):
        print(f"  {phone}: " + ", ".join(f"{unit} {scores(each)[0]:.0%}" for unit, each in found.items()))
        for unit, each in found.items():
            errors[unit] += each
    for unit, target in CALIBRATED.items():
        print(
            "calibrated on five networks, {}: {:.0%} within 10%, median error {:.1%}".format(
                unit, *scores(errors[unit])
            )
        )
        missed.extend([f"calibrated {unit}"] * bool(scores(errors[unit])[0] < target))


def cost():
    paths, seconds = catalogue_paths(), defaultdict(list)
    predictors = list(map(edgemeter.Predictor.load, paths))
    devices = {each.setup.device for each in predictors}
    wide = np.mean([np.sinh(Z90 * stored_of(each).spread) > 0.5 for each in predictors])
    print(f"{wide:.0%} of the predictors have a half-width over 50%")
    missed.extend(["half-widths"] * bool(wide > 0.1))
    size = sum(path.stat().st_size for path in paths)
    with tempfile.TemporaryDirectory() as folder:
        edgemeter.example(model := Path(folder, "model.tflite"))
        for name in ("pi5-ncnn-4threads", "*") * 5:
            start = time.perf_counter()
            command = [sys.executable, "-m", "edgemeter", "predict", model, "--predictor", name]
            subprocess.run(command, check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - start)
    one, every = (np.median(each) for each in seconds.values())
    print(f"{len(paths)} predictors, {len(devices)} devices, {size / 1e6:.1f} MB; all take {every / one:.1f} times one")
    missed.extend(["size or speed"] * bool(len(paths) < 300 or len(devices) < 100 or size > 15e6 or every > 10 * one))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=8, help="fit one table in so many alone")
    every, tables = parser.parse_args().every, published.tables()
    with ProcessPoolExecutor() as pool:
        left_out(tables, pool, every)
        calibration(pool)
    activation_ram()
    missed.extend(["other sources"] * (spot_checks.covered() < 0.8))
    cost()
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
