"""Simulate the shipped cores: their predictors, and the priors of boards. Then run `scripts/catalogue/refit.py`.

Needs the plug-in in plugins/simulator, and `python -m edgemeter_simulator`. The journals stay in build/simulated, so
a second run only fits again.

ncnn's predictors are the priors themselves, so they take a model in any format.
"""

import argparse
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from msgspec.structs import replace

import edgemeter
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.predictor.catalogue import SHIPPED
from edgemeter.predictor.file import SUFFIX, CostModel, read_predictor, write_predictor
from edgemeter.predictor.lowering import lower_for
from edgemeter.records.documents import encode_json
from edgemeter.records.files import write_atomic
from edgemeter.training.building import journal_path
from edgemeter.training.drift import DriftCorrector
from edgemeter.training.fit.dataset import Dataset, Kernels
from edgemeter.training.fit.journal_fit import probe_dataset
from edgemeter.training.fit.prior import load_prior
from edgemeter.training.fit.simulated import SIMULATED, core_predictor, simulated_costs
from edgemeter.training.fit.solver import fit
from edgemeter.training.fit.table_fit import ALWAYS, RULES
from edgemeter.training.journal import Journal
from edgemeter.training.probes.specs import draw_net, runnable, specs_for

BUILT = Path(__file__).resolve().parents[1] / "build" / "simulated"
CORES = "cortex-a53", "cortex-a55", "cortex-a57", "cortex-a72", "cortex-a76", "cortex-a78"
RUNTIMES = {"ncnn": "ncnn", "onnx": "onnxruntime", "tflite": "litert"}  # by their names in a predictor's
BUDGET = "6m"

_IN_TABLES = {"ncnn": ("float32", "dynamic"), "onnx": ("float32",), "tflite": ("float32", "int8")}  # precisions
_NETWORK_WEIGHT = 15
_ALONE_IN_INT8_WEIGHT = 0.05  # ncnn rounds such a layer's input, which in a network the layer before has done
_LEAST_SHARE = 0.02  # of some kernel's time, for a term to be kept


def build(name, folder=BUILT):
    core, runtime, _ = name.rsplit("-", 2)
    path = folder / f"{name}{SUFFIX}"
    if not path.exists():
        started = time.monotonic()
        edgemeter.build(path, device=f"sim://{core}", runtime=RUNTIMES[runtime], budget=BUDGET, keep_journal=True)
        print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
    return path


def as_a_table(samples, model_format):
    """The build's probes, made again and lowered as a published table's networks are."""
    specs = {spec.name: spec for spec in specs_for(model_format) if spec.precision in _IN_TABLES[model_format]}
    samples = [sample for sample in samples if sample.arm in specs]
    graphs = (runnable(draw_net(specs[s.arm], model_format, s.seed, s.scale), s.arm)[0] for s in samples)
    lowered = (lower_for(graph, frozenset(RULES), ANY_FORMAT) for graph in graphs)
    models = [Kernels.of([kernel.row() for kernel in each.kernels]) for each in lowered]
    weights = [_NETWORK_WEIGHT if s.whole else _ALONE_IN_INT8_WEIGHT if "dynamic" in s.arm else 1 for s in samples]
    return Dataset(models, [sample.bursts[0][0] for sample in samples], weights)


def trimmed(data, key, coefficients):
    """Without the digits and the terms that make no difference."""
    shares = np.ones(len(coefficients))
    if key in data.members:
        parts = data.features(key).matrix(list(coefficients)) * np.array(list(coefficients.values()))[:, None]
        shares = (parts / parts.sum(axis=0)).max(axis=1)
    kept = (term for term, share in zip(coefficients.items(), shares, strict=True) if share >= _LEAST_SHARE)
    return {name: float(f"{cost:.3g}") for name, cost in kept}


def cost_model(data, key, coefficients):
    count, features = len(data.members.get(key, ())), data.features(key)
    limits = {name: float(f"{features[name].max():.3g}") for name in ("macs", "traffic", "taps") if count}
    return CostModel(samples=count, spread=0, coefficients=trimmed(data, key, coefficients), limits=limits)


def table_costs(name):
    with Journal(journal_path(path := build(name))) as journal:
        data = as_a_table(journal.samples, read_predictor(path).model_format)
    found = fit(data, load_prior("simulated probes", sorted({*data.members, *ALWAYS})))
    return {key: cost_model(data, key, own) for key, own in found.coefficients.items()}


def shipped(name):
    """ncnn fuses nothing, and a table's terms know its Winograd convolutions, so those predict it better."""
    stored = read_predictor(path := build(name))
    setup = replace(stored.setup, device=name.rsplit("-", 2)[0])
    if setup.runtime == "ncnn":
        return replace(core_predictor(name, setup, RULES), date=stored.date)
    with Journal(journal_path(path)) as journal:
        data = probe_dataset(journal.samples, DriftCorrector(journal.samples)).on(stored.machine)
    kinds = {key: replace(own, coefficients=trimmed(data, key, own.coefficients)) for key, own in stored.kinds.items()}
    return replace(stored, setup=setup, kinds=kinds, yardstick_ms=None, seconds=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as cortex-a76-ncnn-1thread. Default: all")
    names = parser.parse_args().names or [f"{core}-{runtime}-1thread" for runtime in RUNTIMES for core in CORES]
    BUILT.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        costs = simulated_costs() | dict(zip(names, pool.map(table_costs, names), strict=True))
    write_atomic(SIMULATED, f"{encode_json(dict(sorted(costs.items())))}\n".encode())
    simulated_costs.cache_clear()
    for name in names:
        write_predictor(SHIPPED / f"{name}{SUFFIX}", shipped(name))


if __name__ == "__main__":
    main()
