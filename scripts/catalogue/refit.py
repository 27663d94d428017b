"""Refit the catalogue, and the prior that thin tables borrow, and the bounds of doubts, from `../shared/data`.

The first run builds about 500 graphs into build/graphs, in a quarter of an hour, and needs `pip install ".[models]"
pixeltable-yolox pytorchcv ultralytics`.

These published figures are left out:

- Tables whose median error on unseen families is over 25%, as the RZ/V2H's, Core ML's on iOS 13 and the i.MX 93's. A
  microcontroller's few networks may reach 40%, which the ESP32-C3 and the Cortex-M3 exceed.
- Engines that are not public, and ncnn on servers or on little cores alone: no user ships to them.
- Qualcomm's MobileBERT, YOLOv5, VideoMAE, WavLM, and dilated and deformable DETRs: no graph of ours has the listed
  parameters, within 6%. Other vendors' boards have too few networks with a known graph.
- Two sizes of one detector, where the larger was timed as faster. Repeats of one graph count as their median.
- Nota's MixNets, transformers and int8 MobileNet on the Pis, and FastViT in TFLite: conversion dominates their times.
- ncnn's vision transformer: most boards timed an earlier graph of it.
- Hailo's accelerators: the figures are throughputs of a pipeline.
- Language models' tables with under five sizes or no prompt speed, which cannot tell compute from bandwidth.
"""

import argparse
import os
import re

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import bounds
import core_intervals
import core_priors
import kin
import language
import micro_memory
import msgspec
import networks
import published
from intervals import Intervals, timed_precisions
from msgspec.structs import replace

from edgemeter.graph.ops import WEIGHTED_FAMILIES
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.predictor.catalogue import PI5_ON_ONE_THREAD, SHIPPED, catalogue_paths
from edgemeter.predictor.file import SUFFIX, CostModel, PredictorFile, read_predictor, write_predictor
from edgemeter.records.results.evaluation import score
from edgemeter.records.runtimes import is_microcontroller
from edgemeter.training.fit.energy_fit import fit_energy
from edgemeter.training.fit.holdout import Timed
from edgemeter.training.fit.kinship import LEARNED
from edgemeter.training.fit.simulated import with_int8_as_dynamic

MAX_MEDIAN_ERROR = 0.25  # on families left out. A table with more supports no useful predictor
_MAX_MICRO_ERROR = 0.4  # its table has about four networks, and three say little of the fourth
# In MLPerf, the one source of energies.
_ON_THE_METER = "the whole board, its idle power too"
_ON_THE_MICRO_METER = "the supply of the chip, at its submitter's voltage"
LEFT_OUT = Path(__file__).resolve().parents[2] / "build" / "benchmarks" / "catalogue.json"
BY_KIN, BY_CORE = (LEFT_OUT.with_name(f"catalogue_by_{each}.json") for each in ("kin", "core"))  # its two parts
PRECISIONS = {None: "float", "int8": "int8", "int16": "16-bit activations"}


def _sort_of(row):
    if row.network.startswith(("yolobench-", "yolox-")):
        return "YOLO detector"
    if row.network.startswith("micro-ad"):
        return "autoencoder"
    return "vision transformer" if row.family in networks.TRANSFORMERS else "CNN"


def scope(table):
    """One detector at several sizes counts once."""
    names = {re.sub(r"_int8$|(?<=^yolobench)(-.*)-[0-9]+$", r"\1", row.network): _sort_of(row) for row in table.rows}
    counts = sorted(Counter(names.values()).items())
    precisions = {"int8" if row.network.endswith("_int8") else row.precision for row in table.rows}
    seen = " and ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts)
    seen += ", in " + " and ".join(name for key, name in PRECISIONS.items() if key in precisions)
    return f"{seen} ({table.note})" if table.note else seen


def _is_in_timed_precision(table, key):
    """How one precision compares with another is the device's own, so its kin can't vouch for one."""
    precisions = timed_precisions(table) or {row.precision for row in table.rows}
    if key.precision == "int8":
        return "int8" in precisions
    return None in precisions or key.op.family not in WEIGHTED_FAMILIES


def cost_model(table, fitted, key):
    """A kind that only its kin ran counts as timed, except on an NPU, which may lack it."""
    sources = (fitted.data,) if table.setup.delegate == "npu" else (fitted.data, fitted.kin_data)
    data = next((each for each in sources if key in each.members), None)
    if not (table.teaches_widest or _is_in_timed_precision(table, key)):
        data = None
    samples, limits = 0, {}
    if data:
        samples, features = len(data.members[key]), data.features(key)
        limits = {name: features[name].max() for name in ("macs", "traffic", "taps")}
    return CostModel(
        samples=samples,
        spread=0,
        coefficients=networks.rounded(fitted.coefficients[key]),
        limits=networks.rounded(limits),
    )


def predictor(table, fitted, sigma=0.1, validation=None, familiar=None):
    kinds = {key: cost_model(table, fitted, key) for key in fitted.coefficients}
    is_micro = is_microcontroller(table.setup)
    timed = [Timed(row.network, row.kernels, row.ms, row.mj) for row in table.rows]
    stored = PredictorFile(
        date=table.date,
        setup=table.setup,
        model_format=ANY_FORMAT,
        rules=table.rows[0].rules,
        spread=sigma,
        validation=validation,
        scope=scope(table),
        credit=table.credit,
        familiar=familiar,
        energy=fit_energy(timed, _ON_THE_MICRO_METER if is_micro else _ON_THE_METER),
        kinds=kinds if is_micro else with_int8_as_dynamic(kinds),
    )
    return micro_memory.with_memory(stored) if is_micro else stored


def write_pi5_on_one_thread():
    """No published table is of one thread, so this is the Pi 5's simulated core, at its clock."""
    core = read_predictor(SHIPPED / f"cortex-a76-tflite-1thread{SUFFIX}")
    board = read_predictor(SHIPPED / f"pi5-tflite-4threads{SUFFIX}").setup
    setup = replace(core.setup, device=board.device, product=board.product, ram_bytes=board.ram_bytes)
    write_predictor(PI5_ON_ONE_THREAD, replace(core, setup=setup))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    tables = published.tables()
    with ProcessPoolExecutor() as pool:
        by_kin = kin.cross_validate(tables, pool.map)
        by_core = core_priors.cross_validate(tables, pool.map)
    shares = core_priors.choose_shares(tables, by_kin, by_core)
    left_out = by_kin | {name: core_priors.blended_ms(name, by_kin, by_core, each) for name, each in shares.items()}
    LEFT_OUT.parent.mkdir(parents=True, exist_ok=True)
    for path, times in ((LEFT_OUT, left_out), (BY_KIN, by_kin), (BY_CORE, by_core)):
        path.write_bytes(msgspec.json.encode({name: ms.tolist() for name, ms in times.items()}))
    kin_fits, groups = kin.fit_kin(tables)
    fits = core_priors.with_cores(tables, kin_fits, shares)
    learned = {
        name: {str(key): networks.rounded(each) for key, each in group.items()} for name, group in groups.items()
    }
    LEARNED.write_bytes(msgspec.json.encode(learned) + b"\n")
    released = {path.stem for path in catalogue_paths()}  # users' programs name these, so they stay
    intervals = Intervals(left_out)
    for path in catalogue_paths():
        path.unlink()
    for table in (each for each in tables if each.is_shipped):
        compared = [scored for _, scored in intervals.comparisons(table)]
        found = replace(score(compared), models=(), raw=None) if compared else None
        most = _MAX_MICRO_ERROR if is_microcontroller(table.setup) else MAX_MEDIAN_ERROR
        if found and found.median_error > most and table.name not in released:
            print(f"left out {table.name}: median error {found.median_error:.0%}")
            continue
        stored = predictor(table, fits[table.name], intervals.spread(table), found, intervals.domain(table))
        write_predictor(SHIPPED / f"{table.name}{SUFFIX}", stored)
    for name, stored in language.predictors():
        write_predictor(SHIPPED / f"{name}{SUFFIX}", stored)
    shipped = (table for table in tables if (SHIPPED / f"{table.name}{SUFFIX}").exists())
    bounds.write((table, predictor(table, kin_fits[table.name])) for table in shipped)
    core_intervals.write()
    write_pi5_on_one_thread()
    print(f"{len(catalogue_paths())} predictors, {sum(path.stat().st_size for path in catalogue_paths()):,} bytes")


if __name__ == "__main__":
    main()
