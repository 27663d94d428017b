"""Records this CPU for accuracy.py: builds for each runtime, and its timings of the real models.

It takes about an hour, with nothing else running. It skips what the recording has, so delete a file to redo its step.

Record every CPU that is new to the project. For ExecuTorch, give `--name CPU.executorch --runtime executorch --steps
10m report tuning`. Preloading `hide_avx512.c` makes the runtimes choose their AVX2 kernels.
"""

import argparse
import re
import sys
from pathlib import Path

import judged
from footprint import peak_memory
from recordings import KEPT, LONG, SHORT, Recording

import edgemeter
from edgemeter.devices.device import Device
from edgemeter.measuring.request import Request, measure_request
from edgemeter.records.durations import seconds
from edgemeter.training.building import FIRST_THREADS_SHARE, journal_path
from edgemeter.training.journal import Journal
from edgemeter.training.prober import PROBING_SHARE

MAX_BUILD_MB = 3072
STEPS = (SHORT, LONG, *judged.SETS, "threads")


def name_of_this_cpu():
    """`AMD EPYC (family 26, model 2)` is `epyc-26-2`."""
    with Device("local").connected() as device:
        words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", device.facts.cpu.lower()))
    return "-".join(word for word in words if word not in ("amd", "intel", "processor", "cpu", "family", "model"))


def build(recording, runtime, budget, folder, threads=1):
    """The predictor stays in `folder`, for the other benchmarks."""
    if recording.journal_file(runtime, budget, threads).exists():
        return
    path = folder / f"{runtime}-{threads}t-{budget}.predictor"
    for stale in (journal_path(path), journal_path(path, threads)):
        stale.unlink(missing_ok=True)
    if threads > 1:  # its first part is a build for one thread
        header, samples = recording.journal(runtime, budget)
        with Journal(journal_path(path)) as journal:
            journal.begin(header)
            journal.add(first_part(samples, budget))
    with peak_memory() as peak:
        built = edgemeter.build(path, runtime=runtime, threads={1, threads}, budget=budget, keep_journal=True)
    print(f"{path.name}: {built.seconds:.0f} s, and at most {peak.mb:.0f} MB of {MAX_BUILD_MB}", flush=True)
    recording.keep_journal(journal_path(path, threads if threads > 1 else None), runtime, budget, threads)


def first_part(samples, budget):
    """What a build for several thread counts would have timed on the fewest."""
    return [each for each in samples if each.elapsed_s <= PROBING_SHARE * FIRST_THREADS_SHARE * seconds(budget, "")]


def measured(paths, runtime, duration_s, threads=1):
    """Of the models that run. It names the others."""
    graphs = []
    for path in paths:
        try:
            graphs.append(judged.load(path))
        except edgemeter.EdgemeterError as error:
            print("is not read:", error, file=sys.stderr)
    results = measure_request(graphs, Request(runtime=runtime, threads=threads, duration=duration_s))
    for error in (each for each in results if isinstance(each, edgemeter.EdgemeterError)):
        print("does not run:", error, file=sys.stderr)
    return [each for each in results if isinstance(each, edgemeter.Measurement)]


def measure(recording, runtime, models, options, threads=1):
    if not recording.timings_file(runtime, models, threads).exists():
        paths = judged.paths_in(models, runtime, options.folder)
        recording.keep_timings(measured(paths, runtime, options.duration, threads), runtime, models, threads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", help="by default, from the CPU's")
    parser.add_argument("--runtime", nargs="+", choices=judged.FORMATS | judged.OTHER_FORMATS, default=judged.FORMATS)
    parser.add_argument("--steps", nargs="+", default=STEPS, help=f"budgets, sets of models, and threads: {STEPS}")
    parser.add_argument("--duration", type=float, default=2.0, help="seconds for each model")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    recording = Recording(KEPT / (options.name or name_of_this_cpu()))
    for runtime in options.runtime:
        for step in options.steps:
            if step in judged.SETS:
                measure(recording, runtime, step, options)
            elif step == "threads":
                build(recording, runtime, LONG, options.folder, 2)
                measure(recording, runtime, "report", options, 2)
            else:
                build(recording, runtime, step, options.folder)


if __name__ == "__main__":
    main()
