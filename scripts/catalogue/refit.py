"""Refit the catalogue, and the prior that thin tables borrow, and the bounds of doubts, from `../shared/data`."""

import argparse
import math
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import bounds
import kin
import language
import msgspec
import numpy as np
import published
from msgspec.structs import replace

from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.lowering.rows import WEIGHTED_FAMILIES, KernelKey
from edgemeter.predictor.catalogue import SHIPPED, catalogue_paths
from edgemeter.predictor.file import SUFFIX, CostModel, PredictorFile, write_predictor
from edgemeter.records.results.evaluation import Z90, Scored, score
from edgemeter.training.fit.kinship import LEARNED
from edgemeter.training.fit.table_fit import RULES

MAX_MEDIAN_ERROR = 0.25  # on families left out. A table with more supports no useful predictor
LEFT_OUT = Path(__file__).resolve().parents[2] / "build" / "benchmarks" / "catalogue.json"
PRECISIONS = {None: "float", "int8": "int8", "int16": "16-bit activations"}


def spread(errors, families):
    """The sigma whose interval holds nine in ten of these logarithms."""
    order, weights = np.argsort(np.abs(errors)), kin.weights(families)
    reached = np.searchsorted(np.cumsum(weights[order]), 0.9 * weights.sum())
    return round(float(np.abs(errors)[order[reached]]) / Z90, 4)


def comparisons(table, predicted):
    """Each family is judged by the interval that the other families' errors set."""
    families, errors = np.array([row.family for row in table.rows]), np.log(predicted / [row.ms for row in table.rows])
    reaches = {each: math.exp(Z90 * spread(errors[families != each], families[families != each])) for each in families}
    return [
        Scored(row.network, row.ms, ms, ms / reaches[row.family], ms * reaches[row.family])
        for row, ms in zip(table.rows, predicted.tolist(), strict=True)
    ]


def scope(table):
    networks = {row.network.removesuffix("_int8"): row.family in published.TRANSFORMERS for row in table.rows}
    counts = {"CNN": len(networks) - sum(networks.values()), "vision transformer": sum(networks.values())}
    precisions = {"int8" if row.network.endswith("_int8") else row.precision for row in table.rows}
    seen = " and ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)
    seen += ", in " + " and ".join(name for key, name in PRECISIONS.items() if key in precisions)
    return f"{seen} ({table.note})" if table.note else seen


def cost_model(table, fitted, key):
    """A kind that only its kin ran counts as timed, except on an NPU, which may lack it."""
    sources = (fitted.data,) if table.setup.delegate == "npu" else (fitted.data, fitted.kin_data)
    data = next((each for each in sources if key in each.members), None)
    samples, limits = 0, {}
    if data:
        samples, features = len(data.members[key]), data.features(data.members[key])
        limits = {name: features[name].max() for name in ("macs", "traffic", "taps")}
    return CostModel(
        samples=samples,
        spread=0,
        coefficients=published.rounded(fitted.coefficients[key]),
        limits=published.rounded(limits),
    )


def predictor(table, fitted, sigma=0.1, validation=None):
    kinds = {key: cost_model(table, fitted, key) for key in fitted.coefficients}
    if any(
        key.precision == "dynamic" for key in kinds
    ):  # ncnn runs any int8 model so, and keeps its other layers in float
        floats = [key for key in kinds if key.op.family not in WEIGHTED_FAMILIES and kinds[key].samples]
        for key in [
            key for key in kinds if key.precision == "dynamic" or (key.precision == "float32" and key in floats)
        ]:
            kinds[KernelKey.of(key.op, "int8", key.variant)] = kinds[key]
    return PredictorFile(
        date=table.date,
        setup=table.setup,
        model_format=ANY_FORMAT,
        rules=RULES,
        spread=sigma,
        validation=validation,
        scope=scope(table),
        credit=table.credit,
        kinds=kinds,
    )


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    tables = published.tables()
    with ProcessPoolExecutor() as pool:
        left_out = kin.cross_validate(tables, pool.map)
    LEFT_OUT.parent.mkdir(parents=True, exist_ok=True)
    LEFT_OUT.write_bytes(msgspec.json.encode({name: ms.tolist() for name, ms in left_out.items()}))
    fits, groups = kin.fit_kin(tables)
    learned = {
        name: {str(key): published.rounded(each) for key, each in group.items()} for name, group in groups.items()
    }
    LEARNED.write_bytes(msgspec.json.encode(learned) + b"\n")
    released = {path.stem for path in catalogue_paths()}  # users' programs name these, so they stay
    for path in catalogue_paths():
        path.unlink()
    for table in tables:
        found = replace(score(comparisons(table, left_out[table.name])), models=(), raw=None)
        if found.median_error > MAX_MEDIAN_ERROR and table.name not in released:
            print(f"left out {table.name}: median error {found.median_error:.0%}")
            continue
        errors = np.log(left_out[table.name] / [row.ms for row in table.rows])
        sigma = spread(errors, [row.family for row in table.rows])
        write_predictor(SHIPPED / f"{table.name}{SUFFIX}", predictor(table, fits[table.name], sigma, found))
    for table in language.tables():
        write_predictor(SHIPPED / f"{table.name}{SUFFIX}", language.predictor(table))
    bounds.write(tables)
    print(f"{len(catalogue_paths())} predictors, {sum(path.stat().st_size for path in catalogue_paths()):,} bytes")


if __name__ == "__main__":
    main()
