"""Accuracy on real models, beside a multiply-adds baseline, and how well measurements repeat.

Each step keeps its result in --folder, and a later run uses what is there. Delete a file to redo its step.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import judged
import numpy as np
from footprint import peak_memory
from msgspec.structs import replace

import edgemeter
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.rows import SIZE_FIELDS
from edgemeter.measuring.request import Request, measure_request
from edgemeter.predicting.predictor import on_threads, stored_of
from edgemeter.predictor.file import write_predictor
from edgemeter.records.durations import seconds
from edgemeter.training.building import FIRST_THREADS_SHARE, journal_path
from edgemeter.training.fit.journal_fit import fit_journal
from edgemeter.training.fit.thread_fit import fit_scaling
from edgemeter.training.journal import Journal
from edgemeter.training.prober import PROBING_SHARE

MIN_MS = 0.5
TARGETS = {
    "within_10": (0.90, 1),
    "median_error": (0, 0.04),
    "covered": (0.85, 0.97),
    "median_half_width": (0, 0.12),
}
GROUP_TARGET, MEMORY_TARGET, PRECISION_TARGET = 0.75, 0.8, 0.9
ROUGH_TARGET = 0.8  # within 10%, for a 1-minute build and for several threads
MAX_BUILD_MB = 3000
MAX_DISAGREEMENT = 0.03
BUDGETS = ["30s", "1m", "2m", "5m", "10m"]
CONTINUES = {"5m": "2m", "10m": "5m"}  # from two minutes on, probes have their full size
missed = []


def resume(path, earlier, until_s):
    """Starts a build's journal with the first seconds of an earlier build's."""
    if journal_path(earlier).exists() and not journal_path(path).exists():
        with Journal(journal_path(earlier)) as source, Journal(journal_path(path)) as journal:
            journal.begin(source.header)
            journal.add([each for each in source.samples if each.elapsed_s <= until_s])


def predictor_for(options, budget):
    def path_for(name, threads=options.threads):
        return options.folder / f"{options.runtime}-{threads}t-{name}.predictor"

    path = path_for(budget)
    if not path.exists():
        if options.threads == 1:
            resume(path, path_for(CONTINUES.get(budget)), math.inf)
        else:  # its first part is a build for one thread
            resume(path, path_for(budget, 1), PROBING_SHARE * FIRST_THREADS_SHARE * seconds(budget, ""))
        with peak_memory() as peak:
            edgemeter.build(
                path, runtime=options.runtime, threads={1, options.threads}, budget=budget, keep_journal=True
            )
        print(f"the build and its child processes held at most {peak.mb:.0f} MB")
        missed.extend(["a build's memory"] * (peak.mb > MAX_BUILD_MB))
    return path, on_threads(edgemeter.Predictor.load(path), options.threads)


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
    fields = [
        SIZE_FIELDS.index(name) for name in ("rows", "columns", "depth", "groups", "taps", "window_stride", "width")
    ]
    ops = ((key.op, size) for key, size, *_ in kernels)
    return {(op, *(size[i] for i in fields)) for op, size in ops if op.family in ("conv", "matmul", "pool")}


def without_judged_shapes(path, predictor, measured, name):
    """The build fitted again, less every probe in which chance put a layer with a judged model's shape."""
    clean = path.with_suffix(f".without-{name}.predictor")
    if not clean.exists():
        judged_shapes = layer_shapes(
            k.row() for each in measured for k in lower(graph_of(each), frozenset(stored_of(predictor).rules)).kernels
        )

        def unlike(more_threads):
            with Journal(journal_path(path, more_threads)) as journal:
                kept = [each for each in journal.samples if judged_shapes.isdisjoint(layer_shapes(each.kernels))]
            print(f"left out {len(journal.samples) - len(kept):,} of {len(journal.samples):,} probes")
            return journal.header, kept

        stored, threads = fit_journal(*unlike(None), judged.FORMATS[predictor.setup.runtime]), predictor.setup.threads
        if threads > 1:
            stored = replace(stored, scalings=(fit_scaling(stored, threads, unlike(threads)[1]),))
        write_predictor(clean, stored)
    return on_threads(edgemeter.Predictor.load(clean), predictor.setup.threads)


def memory(predictor, measured):
    """The shares within 15% or 5 MB, and inside their interval."""
    pairs = [(predictor.predict(graph_of(each)), each.peak_memory_mb) for each in measured]
    near = np.mean([abs(found.memory_mb - mb) <= max(0.15 * mb, 5) for found, mb in pairs])
    return near, np.mean([found.memory_low_mb <= mb <= found.memory_high_mb for found, mb in pairs])


def as_if_quantized(predictor, measured):
    """For each quantized file, what its float twin is predicted to take with `precision`, over its own prediction."""
    ratios = []
    for path in (Path(each.model) for each in measured):
        model, form, ending = path.name.rsplit(".", 2)
        if form not in ("float", "legacy"):
            priced = predictor.predict(path.with_name(f"{model}.float.{ending}"), precision=form.replace("qdq", "int8"))
            ratios.append(priced.latency_ms / predictor.predict(path).latency_ms)
    return np.array(ratios)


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

    first = None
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
        near, covered = memory(clean, first)
        print(f"memory: {near:.0%} within 15% or 5 MB, {covered:.0%} covered")
        shares = {"memory": (near, MEMORY_TARGET)}
        shares |= {group: (np.mean(errors <= 0.1), GROUP_TARGET) for group, errors in groups.items()}
        if groups:
            gaps = np.abs(as_if_quantized(clean, first) - 1)
            print(f"--precision ({len(gaps)}): {np.mean(gaps <= 0.1):.0%} within 10%, worst {max(gaps):.1%}")
            shares["--precision"] = np.mean(gaps <= 0.1), PRECISION_TARGET
        if budget == "10m" and options.threads == 1:
            missed.extend(name for name, (share, target) in shares.items() if share < target)
            missed.extend(name for name, (low, high) in TARGETS.items() if not low <= getattr(found, name) <= high)
            missed.extend(failure.model for failure in found.failures)
        elif budget in ("1m", "10m") and found.within_10 < ROUGH_TARGET:
            missed.append(f"within_10 after {budget} on {options.threads} threads")
    if not options.once:
        second = {each.model: each for each in measurements(options, "second", predictor)}
        pairs = [(each, second[each.model]) for each in first if each.model in second]
        raw = [abs(math.log(b.latency_ms / a.latency_ms)) for a, b in pairs]
        removed = [abs(math.log(b.latency_ms / b.yardstick_ms / a.latency_ms * a.yardstick_ms)) for a, b in pairs]
        print(f"\nmeasured twice: median {np.median(removed):.1%}, worst {max(removed):.1%}; raw {np.median(raw):.1%}")
        missed.extend(["repeatability"] if np.median(removed) > MAX_DISAGREEMENT else [])
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
