"""`compare` and `advise` against measurements, on the zoo's models.

It needs a predictor for each runtime on this machine, as `record.py` leaves them in its folder.

Each pair is a model and the same with one block dropped, or one stage at half its width. Each advised model, one of
each architecture, must lose 30% of its predicted time.
"""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path

import judged
import numpy as np

import edgemeter
from edgemeter.diagnosis.tree import stages
from edgemeter.editing.editor import Edit, Editor
from edgemeter.prepare.onnx.edited import edited_onnx
from edgemeter.prepare.tflite.edited import edited_tflite

PAIRS, SELF_COMPARISONS, ADVISED, LOSE = 30, 20, 10, 0.3
missed = []


def check(name, figure, is_met):
    print(f"{name}: {figure}", flush=True)
    missed.extend([name] * (not is_met))


def one_edit(graph, predictor, draw):
    """A dropped block or a stage of half its width, with the module that it is in. None if the model has neither."""
    editor = Editor(graph)
    edits = [(name, Edit(dropped=(name,))) for name in editor.blocks if " " not in name]
    edits = draw.sample(edits, min(len(edits), 2))
    for stage in stages(predictor.predict(graph).kernels)[:2]:
        edits.append((stage.module, Edit(width=0.5, layers=frozenset(each.name for each in stage.kernels))))
    draw.shuffle(edits)
    return next(((module, edited) for module, edit in edits if (edited := editor.apply(edit))), None)


def pairs(models, folder, duration):
    draw, errors, first, inside = random.Random(0), [], [], []
    for path, predictor in draw.sample(models, len(models)):
        if len(errors) == PAIRS or not (edit := one_edit(graph := judged.load(path), predictor, draw)):
            continue
        write = edited_onnx if graph.format == "onnx" else edited_tflite
        (new := folder / f"edited{path.suffix}").write_bytes(write(graph, edit[1]))
        ours, real = (
            edgemeter.compare(path, new, predictor),
            edgemeter.compare(path, new, device="local", duration=duration),
        )
        errors.append(abs(ours.ratio / real.ratio - 1))
        inside.append(ours.ratio_low <= real.ratio <= ours.ratio_high)
        first.append(f"{ours.changes[0].name}.".startswith(f"{edit[0]}."))
    within = np.mean(np.array(errors) <= 0.05)
    check(f"of {len(errors)} ratios, within 5%", f"{within:.0%}, median error {np.median(errors):.1%}", within >= 0.9)
    check("the edited module is first", f"{sum(first)} of {len(first)}", all(first))
    print(f"the measured ratio is inside the predicted interval for {np.mean(inside):.0%}")


def itself(models, folder, duration):
    chosen = random.Random(1).sample(models, SELF_COMPARISONS)
    found = [edgemeter.compare(x, x, device="local", max_slower="10%", duration=duration) for x, _ in chosen]
    failed, worst = sum(not each.passed for each in found), max(abs(each.ratio - 1) for each in found)
    check(
        "a model fails a 10% gate against itself", f"{failed} of {len(found)}, at most {worst:.1%} apart", failed <= 1
    )


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "edgemeter", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def advice(models, folder, duration):
    """One file of each architecture, from each group in turn."""
    by_group = {}
    for path, predictor in random.Random(2).sample(models, len(models)):
        by_group.setdefault(judged.group_of(SET, path), {}).setdefault(path.name.split(".")[0], (path, predictor))
    turns = sorted((i, group, x) for group, own in by_group.items() for i, x in enumerate(own.values()))
    counts, errors, relative, commands, calls = [], [], [], [], []
    for *_, (path, predictor) in turns[:ADVISED]:
        stored, times = folder / f"{predictor.name}.predictor", [time.perf_counter()]
        max_ms = predictor.predict(path).latency_ms * (1 - LOSE)
        times.append(time.perf_counter())
        edgemeter.advise(path, predictor, max_ms=max_ms)
        calls.append((time.perf_counter() - times[1]) / (times[1] - times[0]))
        options = path, "--predictor", stored
        commands.append(seconds("advise", *options, "--max-ms", max_ms) / seconds("predict", *options))
        found = edgemeter.advise(path, predictor, max_ms=max_ms, verify=True, duration=duration)
        counts.append(sum(each.fits for each in found.options))
        errors += [each.latency_ms / (each.measured_ms or 1e-9) - 1 for each in found.options]
        drift = found.latency_ms / found.measured_ms
        relative += [each.latency_ms / drift / (each.measured_ms or 1e-9) - 1 for each in found.options]
    check("options that fit", f"{min(counts)} to {max(counts)} for each model", min(counts) >= 2)
    within, beside = (np.mean(np.abs(each) <= 0.1) for each in (errors, relative))
    check(
        f"of {len(errors)} options, within 10%", f"{within:.0%}; {beside:.0%} relative to the original", within >= 0.85
    )
    check("advise over predict, as commands", f"at most {max(commands):.1f}", max(commands) <= 20)
    check("advise over predict, as calls", f"at most {max(calls):.1f}", max(calls) <= 20)


if __name__ == "__main__":
    parser, steps = (
        argparse.ArgumentParser(description=__doc__),
        {each.__name__: each for each in (pairs, itself, advice)},
    )
    parser.add_argument("steps", nargs="*", help=f"{', '.join(steps)}; all by default")
    parser.add_argument("--set", choices=("tuning", "report"), default="report")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--duration", default="3s")
    options = parser.parse_args()
    SET, models = options.set, []
    for runtime in judged.FORMATS:
        loaded = edgemeter.Predictor.load(options.folder / f"{runtime}-1t-10m.predictor")
        models += [(path, loaded) for path in judged.zoo_paths(SET, runtime, options.folder)]
    for name in options.steps or steps:
        steps[name](models, options.folder, options.duration)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)
