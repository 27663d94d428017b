"""Tying a build's quick timings to what `measure` reports.

A probe gets a few runs in a crowded process, with caches that the others have emptied. `measure` gives a model a
process of its own and dozens of bursts, and so differs by a few percent. Measuring some of the build's
networks again, in full, shows by how much. It also gives their peak memory.
"""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from edgemeter.formats.reading import read_model
from edgemeter.formats.writing import write_model
from edgemeter.lowering.footprint import footprint
from edgemeter.predictor.lowering import lower_for
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.scratch import ScratchFolder
from edgemeter.runtimes.target import Target
from edgemeter.timing.job import Job
from edgemeter.timing.protocol import measure_jobs
from edgemeter.training.drift import DriftCorrector
from edgemeter.training.journal import Peak, Sample
from edgemeter.training.probes.specs import draw_net, specs_for

_SECONDS_EACH = 0.4
_AT_ONCE = 12  # each has a process of over 100 MB
_SIZE_IN_YARDSTICKS = (10, 500)  # long enough to be a model, short enough for many bursts
_USUAL_YARDSTICKS = 70  # most real models take longer than this, and their offset is the one that matters


def measure_anchors(
    target: Target, samples: Sequence[Sample], rules: frozenset[str], count: int, elapsed_s: float
) -> list[Sample]:
    """Up to `count` new samples."""
    model_format = target.runtime.format
    corrector = DriftCorrector(samples)
    specs = {spec.name: spec for spec in specs_for(model_format) if spec.generator.whole}
    taken = {(sample.arm, sample.seed) for sample in samples if not sample.is_probe}
    low, high = (factor * corrector.reference_ms for factor in _SIZE_IN_YARDSTICKS)
    candidates = [
        sample
        for sample in reversed(samples)
        if sample.arm in specs and sample.use != "validate" and (sample.arm, sample.seed) not in taken
        if low <= corrector.steady(sample).ms <= high
    ]

    def rank(sample: Sample) -> tuple[bool, bool]:
        timing = corrector.steady(sample)
        return timing.ms < _USUAL_YARDSTICKS * corrector.reference_ms, timing.noise is not None

    candidates.sort(key=rank)
    with ScratchFolder() as folder:
        chosen = []
        for index, sample in enumerate(candidates[:count]):
            path = Path(folder, str(index))
            net = draw_net(specs[sample.arm], model_format, sample.seed, sample.scale, sample.pick)
            path.write_bytes(write_model(net))
            lowered = lower_for(graph := read_model(path), rules, model_format)
            # A journal from another release may hold a seed that now draws another network.
            if sorted(kernel.row() for kernel in lowered.kernels) == sorted(sample.kernels):
                chosen.append((sample, Job(graph, target), footprint(lowered)))
        jobs = [job for _, job, _ in chosen]
        results = measure_jobs(jobs, _SECONDS_EACH, corrector.reference_ms, at_once=_AT_ONCE)
    return [
        msgspec.structs.replace(
            sample,
            use="memory" if found.noisy else "anchor",
            memory=_peak(found, amounts),
            memory_yardstick_ms=found.memory_yardstick_ms,
            bursts=[(found.latency_ms, found.yardstick_ms, found.yardstick_ms)],
            cost_s=0,
            elapsed_s=elapsed_s,
        )
        for (sample, _, amounts), found in zip(chosen, results, strict=True)
        if isinstance(found, Measurement) and found.latency_ms and found.yardstick_ms
    ]


def _peak(found: Measurement, amounts: dict[str, float]) -> Peak | None:
    peak_mb = found.peak_memory_mb or 0
    return Peak(peak_mb, amounts, found.runtime_memory_mb) if peak_mb > 0 else None
