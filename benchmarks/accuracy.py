"""Fits every recording's builds again, with today's code, and scores each on that CPU's timings of real models.

It times nothing: record.py does. No CPU is in the prior that it is fitted with.
"""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import judged
import numpy as np
from msgspec.structs import replace
from record import first_part
from recordings import LONG, SHORT, every_recording, prior_from, taught_by

import edgemeter
from edgemeter.lowering.rows import SIZE_FIELDS
from edgemeter.predicting.predictor import on_threads
from edgemeter.predictor.lowering import lower_for
from edgemeter.records.results.evaluation import Scored, score
from edgemeter.records.runtimes import facts_named
from edgemeter.training.fit.journal_fit import fit_journal
from edgemeter.training.fit.thread_fit import fit_scaling

MIN_MS = 0.5
# The least and the most of each figure, by build, threads and set of models.
TARGETS = {
    (LONG, 1, "report"): {
        "within_10": (0.93, 1),
        "median_error": (0, 0.03),
        "covered": (0.85, 0.97),
        "median_half_width": (0, 0.1),
        "worst_group": (0.8, 1),
        "memory": (0.85, 1),
        "precision": (0.9, 1),
    },
    (LONG, 1, "shared"): {"within_10": (0.9, 1)},
    (SHORT, 1, "report"): {"within_10": (0.85, 1)},
    (LONG, 2, "report"): {"within_10": (0.8, 1)},
}
OTHER_TARGETS = {"executorch": {(LONG, 1, "report"): {"within_10": (0.85, 1)}}}
_SHAPE = [SIZE_FIELDS.index(name) for name in ("rows", "columns", "depth", "groups", "taps", "window_stride", "width")]

graph_at = cache(judged.load)


def timed_models(recording, runtime, models, threads, folder):
    """Each one's path and its measurement."""
    timings = recording.timings(runtime, models, threads)
    paths = judged.paths_in(models, runtime, folder) if timings else []
    return [
        (path, timings[path.name]) for path in paths if path.name in timings and timings[path.name].latency_ms >= MIN_MS
    ]


def layer_shapes(kernels):
    """Of convolutions, matrix products and pools, whatever their precision."""
    ops = ((key.op, size) for key, size, *_ in kernels)
    return {(op, *(size[i] for i in _SHAPE)) for op, size in ops if op.family in ("conv", "matmul", "pool")}


def refitted(recording, runtime, build, threads, recorded, paths):
    """Without every probe in which chance put a layer with the shape of one in these models."""
    header, samples = recording.journal(runtime, build)
    model_format = (judged.FORMATS | judged.OTHER_FORMATS)[runtime]
    lowered = (lower_for(graph_at(path), frozenset(header.rules), model_format) for path in paths)
    judged_shapes = layer_shapes(kernel.row() for each in lowered for kernel in each.kernels)

    def unlike(probes):
        return [each for each in probes if judged_shapes.isdisjoint(layer_shapes(each.kernels))]

    kept = unlike(first_part(samples, build) if threads > 1 else samples)
    stored = fit_journal(header, kept, model_format, recorded=recorded)
    if threads > 1:
        scaling = fit_scaling(stored, threads, unlike(recording.journal(runtime, build, threads)[1]))
        stored = replace(stored, scalings=(scaling,))
    return on_threads(edgemeter.Predictor(f"{runtime}-{build}", stored), threads)


def scored(predictor, timed):
    """The evaluation, and the share whose peak memory is within 15% or 5 MB."""
    rows = []
    near = []
    for path, measured in timed:
        found = predictor.predict(graph_at(path))
        drift = measured.yardstick_ms / predictor.yardstick_ms
        rows.append(Scored(path.name, measured.latency_ms, found.latency_ms, found.low_ms, found.high_ms, drift=drift))
        near.append(abs(found.memory_mb - measured.peak_memory_mb) <= max(0.15 * measured.peak_memory_mb, 5))
    return score(rows), float(np.mean(near))


def baseline(timed):
    """Milliseconds per multiply-add, as the median over the other judged models. That flatters it."""
    rates = np.array([each.latency_ms / each.macs for _, each in timed if each.macs])
    errors = np.array([abs(np.median(np.delete(rates, i)) / rate - 1) for i, rate in enumerate(rates)])
    return f"{np.mean(errors <= 0.1):.0%} within 10%, median error {np.median(errors):.1%}"


def as_if_quantized(predictor, timed):
    """For each quantized file, what its float twin is predicted to take with `precision`, over its own prediction."""
    ratios = []
    for path, _ in timed:
        model, form, ending = path.name.rsplit(".", 2)
        if form not in ("float", "legacy"):
            twin = graph_at(path.with_name(f"{model}.float.{ending}"))
            priced = predictor.predict(twin, precision=form.replace("qdq", "int8"))
            ratios.append(priced.latency_ms / predictor.predict(graph_at(path)).latency_ms)
    return np.array(ratios)


def by_group(models, found):
    """Whether each model is within 10%."""
    groups = {}
    for row in found.models:
        groups.setdefault(judged.group_of(models, row.model), []).append(abs(row.error) <= 0.1)
    return groups


def line(scores):
    return (
        f"{scores.within_10:.0%} within 10%, median error {scores.median_error:.1%}, "
        f"{scores.covered:.0%} inside an interval of ±{scores.median_half_width:.1%}"
    )


def judge(predictor, models, timed, lists_models):
    """The figures, and the lines that tell them."""
    found, memory = scored(predictor, timed)
    figures = {name: getattr(found, name) for name in ("within_10", "median_error", "covered", "median_half_width")}
    figures["memory"] = memory
    lines = [
        f"  drift of {found.drift:.3f} removed: {line(found)}",
        f"  raw: {line(found.raw)}",
        f"  memory: {memory:.0%} within 15% or 5 MB. Multiply-adds: {baseline(timed)}",
    ]
    if models != "shared":
        groups = by_group(models, found)
        gaps = np.abs(as_if_quantized(predictor, timed) - 1)
        figures |= {"worst_group": min(map(np.mean, groups.values())), "precision": np.mean(gaps <= 0.1)}
        lines.append("  " + ", ".join(f"{group} {sum(each)} of {len(each)}" for group, each in groups.items()))
        lines.append(f"  --precision: {np.mean(gaps <= 0.1):.0%} within 10%, at worst {max(gaps):.1%}")
    if lists_models and models != "report":  # a miss that is studied judges nothing
        lines += [f"    {row.model:46}{row.measured_ms:9.2f} ms {row.error:+7.1%}" for row in found.models]
    return figures, lines


def judge_runtime(options, runtime):
    """A record of the figures for each recording, build, count of threads and set of models."""
    recordings = every_recording()
    taught = {} if options.no_prior else taught_by(facts_named(runtime).kernels_of or runtime, recordings)
    records = []
    for recording in (each for each in recordings if not options.recording or each.name in options.recording):
        builds = [(build, 1) for build in recording.builds(runtime)] + [(LONG, 2)]
        for build, threads in builds:
            sets = {name: timed_models(recording, runtime, name, threads, options.folder) for name in options.models}
            paths = [path for timed in sets.values() for path, _ in timed]
            if not paths or (options.build and build not in options.build):
                continue
            predictor = refitted(recording, runtime, build, threads, prior_from(taught, recording.cpu), paths)
            for models, timed in ((name, timed) for name, timed in sets.items() if timed):
                figures, lines = judge(predictor, models, timed, options.list)
                title = f"{recording.name}, {runtime}, {build}, {threads} thread(s), {len(timed)} {models}"
                print(title, *lines, sep="\n", flush=True)
                by_build = TARGETS if runtime in judged.FORMATS else OTHER_TARGETS.get(runtime, {})
                targets = by_build.get((build, threads, models), {})
                missed = [name for name, (low, high) in targets.items() if not low <= figures[name] <= high]
                records.append({"title": title, "missed": missed, **figures})
    return records


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    runtimes = list(judged.FORMATS | judged.OTHER_FORMATS)
    parser.add_argument("--runtime", nargs="+", choices=runtimes, default=runtimes)
    parser.add_argument("--models", nargs="+", choices=judged.SETS, default=judged.SETS)
    parser.add_argument("--recording", nargs="+", help="by default, all")
    parser.add_argument("--build", nargs="+", help="budgets; by default, all")
    parser.add_argument("--no-prior", action="store_true", help="fit with no other CPU's recording")
    parser.add_argument("--list", action="store_true", help="each model's error, but for the report set")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        records = [record for own in pool.map(partial(judge_runtime, options), options.runtime) for record in own]
    (options.folder / "accuracy.json").write_text(json.dumps(records))
    if missed := [f"{record['title']}: {', '.join(record['missed'])}" for record in records if record["missed"]]:
        sys.exit("\n  ".join(["missed:", *missed]))


if __name__ == "__main__":
    main()
