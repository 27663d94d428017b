"""Accuracy on real models, beside a multiply-adds baseline, and how well measurements repeat.

Each step keeps its result in --folder, and a later run uses what is there. Delete a file to redo its step.
"""

import argparse
import json
import math
import shutil
import sys
from pathlib import Path

import judged
import numpy as np

import edgemeter
from edgemeter.api.measuring import Request, measure_request
from edgemeter.api.predictions.predictor import stored_of
from edgemeter.graph.ops import OPS
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.rows import SIZE_FIELDS
from edgemeter.predictor.file import write_predictor
from edgemeter.records.durations import seconds
from edgemeter.training.building import journal_path
from edgemeter.training.fit.journal_fit import fit_journal
from edgemeter.training.journal import Journal

MIN_MS = 0.5
TARGETS = {
    "within_10": (0.90, 1),
    "median_error": (0, 0.04),
    "covered": (0.80, 1),
    "median_half_width": (0, 0.15),
}
GROUP_TARGET = 0.75
MAX_DISAGREEMENT = 0.03
BUDGETS = ["30s", "1m", "2m", "5m", "10m"]
CONTINUES = {"5m": "2m", "10m": "5m"}  # from two minutes on, probes have their full size


def predictor_for(options, budget):
    def path_for(name):
        return options.folder / f"{options.runtime}-{options.threads}t-{name}.predictor"

    path, shorter = path_for(budget), journal_path(path_for(CONTINUES.get(budget)))
    if not path.exists():
        if shorter.exists() and not journal_path(path).exists():
            shutil.copy(shorter, journal_path(path))
        edgemeter.build(path, runtime=options.runtime, threads=options.threads, budget=budget, keep_journal=True)
    return path, edgemeter.Predictor.load(path)


def measurements(options, name, predictor):
    """Of every model that runs. The predictor only says what the yardstick reads on a quiet device."""
    path = options.folder / f"{options.runtime}-{options.threads}t-{options.models}-{name}.json"
    if not path.exists():
        graphs = [judged.load(each) for each in judged.paths_in(options.models, options.runtime, options.folder)]
        request = Request(threads=options.threads, duration=options.duration)
        for result in measure_request(graphs, request, path, predictor.yardstick_ms):
            if isinstance(result, edgemeter.EdgemeterError):
                print("does not run:", result, file=sys.stderr)
    return [each for each in edgemeter.Measurement.load(path) if each.latency_ms >= MIN_MS]


def graph_of(measurement):
    return judged.load(Path(measurement.model))


def baseline(measured):
    """Milliseconds per multiply-add, as the median over the other judged models. That flatters it."""
    rates = np.array([each.latency_ms / edgemeter.inspect(graph_of(each)).macs for each in measured])
    errors = np.array([abs(np.median(np.delete(rates, i)) / rate - 1) for i, rate in enumerate(rates)])
    return f"{np.mean(errors <= 0.1):.0%} within 10%, median error {np.median(errors):.1%}"


def layer_shapes(kernels):
    """Of convolutions, matrix products and pools, whatever their precision."""
    fields = [SIZE_FIELDS.index(name) for name in ("rows", "columns", "depth", "groups", "taps", "stride", "width")]
    ops = ((kind.split("/")[0], size) for kind, size, *_ in kernels)
    return {(op, *(size[i] for i in fields)) for op, size in ops if OPS[op].family in ("conv", "matmul", "pool")}


def without_judged_shapes(path, predictor, measured, name):
    """The build fitted again, less every probe in which chance put a layer with a judged model's shape."""
    clean = path.with_suffix(f".without-{name}.predictor")
    if not clean.exists():
        judged_shapes = layer_shapes(
            k.row() for each in measured for k in lower(graph_of(each), frozenset(stored_of(predictor).rules)).kernels
        )
        with Journal(journal_path(path)) as journal:
            kept = [sample for sample in journal.samples if judged_shapes.isdisjoint(layer_shapes(sample.kernels))]
        print(f"left out {len(journal.samples) - len(kept):,} of {len(journal.samples):,} probes")
        write_predictor(clean, fit_journal(journal.header, kept, judged.FORMATS[predictor.setup.runtime]))
    return edgemeter.Predictor.load(clean)


def by_group(name, found):
    """The sizes of the errors."""
    groups = {}
    for row in found.models:
        groups.setdefault(judged.group_of(name, row.model), []).append(abs(row.error))
    return {group: np.array(errors) for group, errors in groups.items()}


def line(scores):
    return (
        f"{scores.within_10:.1%} within 10%, {scores.within_5:.1%} within 5%, median error {scores.median_error:.1%}, "
        f"{scores.covered:.1%} covered, median interval ±{scores.median_half_width:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=judged.FORMATS, default="litert")
    parser.add_argument("--models", choices=judged.SETS, default="shared")
    parser.add_argument("--budget", nargs="+", default=BUDGETS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--duration", type=float, default=2.0, help="seconds for each model")
    parser.add_argument("--once", action="store_true", help="skip the second round of measurements")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    missed, first = [], None
    for budget in options.budget:
        path, predictor = predictor_for(options, budget)
        first = first or measurements(options, "first", predictor)
        clean = without_judged_shapes(path, predictor, first, options.models)
        found = edgemeter.evaluate(clean, first)
        scores = found.to_dict() | {"seconds": seconds(budget, "")}
        path.with_suffix(f".{options.models}.scores.json").write_text(json.dumps(scores))
        print(f"\n{predictor.setup}; {budget} build, {predictor.seconds:.0f} s")
        for row in found.models if options.models != "report" else ():  # a miss that is studied judges nothing
            print(f"  {Path(row.model).name:46}{row.measured_ms:9.2f} ms {row.error:+7.1%}  drift {row.drift:.2f}")
        print(f"{found.count} models, {len(found.failures)} not predicted, drift {found.drift:.3f}")
        print("drift removed:", line(found))
        print("raw:          ", line(found.raw))
        print(f"own validation ({clean.validation.count}):", line(clean.validation))
        print("multiply-adds:", baseline(first))
        groups = {} if options.models == "shared" else by_group(options.models, found)
        for group, errors in groups.items():
            print(f"  {group} ({len(errors)}): {np.mean(errors <= 0.1):.0%} within 10%, median {np.median(errors):.1%}")
        if budget == "10m" and options.threads == 1:
            missed += [group for group, errors in groups.items() if np.mean(errors <= 0.1) < GROUP_TARGET]
            missed += [name for name, (low, high) in TARGETS.items() if not low <= getattr(found, name) <= high]
            missed += [failure.model for failure in found.failures]
    if not options.once:
        second = {each.model: each for each in measurements(options, "second", predictor)}
        pairs = [(each, second[each.model]) for each in first if each.model in second]
        raw = [abs(math.log(b.latency_ms / a.latency_ms)) for a, b in pairs]
        removed = [abs(math.log(b.latency_ms / b.yardstick_ms / a.latency_ms * a.yardstick_ms)) for a, b in pairs]
        print(f"\nmeasured twice: median {np.median(removed):.1%}, worst {max(removed):.1%}; raw {np.median(raw):.1%}")
        missed += ["repeatability"] if np.median(removed) > MAX_DISAGREEMENT else []
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
