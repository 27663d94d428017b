"""Seeing a neighbour that loads the memory, or another core in use."""

import os
from types import SimpleNamespace

import pytest
from helpers import ONNXRUNTIME_2, built, conv
from msgspec.structs import replace

import edgemeter
from edgemeter.records.quantities import MB
from edgemeter.runtimes.child.gauges import on_cores_in_use
from edgemeter.timing.bursts import NoiseGate, Plan

linux = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="it needs Linux")


def replaying(replies, threads=1):
    """A session that answers each call with the next reply."""
    answers = iter(replies)
    target = SimpleNamespace(threads=threads, timeout_s=1)
    return SimpleNamespace(target=target, call=lambda *_, **__: next(answers), settle=lambda _: None)


def burst(ms, memory_ms=None, yardstick_ms=0.1):
    readings = {"before_ms": yardstick_ms, "after_ms": yardstick_ms}
    return [{"samples_ms": [ms] * 20, "waited_ms": 0, "memory_ms": memory_ms} | readings]


def test_slow_memory_disturbs_a_burst_though_the_yardstick_is_calm():
    calm = [burst(10, 0.05)] * 15 + [burst(10, 0.2)] + [burst(10, 0.05)] * 15  # one reading alone proves nothing
    session = replaying(calm + [burst(15, 0.1)] * 20)
    gate = NoiseGate()
    bursts = [gate.run(session, "", [Plan(0, 10, 12, held_bytes=100 * MB)], 0)[0] for _ in range(51)]
    assert gate.quiet(bursts) == [10] * 31 + [15] * 3
    assert gate.level_ms() == 0.1


def test_each_core_is_held_to_its_own_best():
    """Core 1 is a little one. A neighbour comes to it during the last burst."""
    calm, busy = {"0": 0.1, "1": 0.3}, {"0": 0.1, "1": 0.45}
    session = replaying([calm, burst(10), calm, burst(11), calm, burst(12), busy], threads=2)
    gate = NoiseGate()
    bursts = gate.run(session, "", [Plan(0, 10, 12)] * 3, 0)
    assert (len(bursts), gate.quiet(bursts)) == (3, [10, 11])
    assert [each.readings_ms for each in bursts] == [(0.1, 0.1), (0.1, 0.1), pytest.approx((0.15, 0.15))]


@pytest.mark.parametrize(("run_ms", "warmups"), [(0.05, 12), (1, 12), (3, 5), (14, 1), (50, 1), (100, 0)])
def test_a_burst_warms_a_model_up_for_long_enough_after_another_ran(run_ms, warmups):
    (timed,) = NoiseGate().run(replaying([burst(run_ms)]), "", [plan := Plan(0, run_ms, 12)], 0)
    assert (len(timed.warmup_ms), len(timed.samples_ms)) == (warmups, 20 - warmups)
    assert plan.request()["ms"] == pytest.approx(warmups * run_ms + 12)


def test_a_few_moments_of_a_higher_clock_do_not_move_the_level():
    gate = NoiseGate()
    gate.note([0.09] * 4 + [0.1] * 1000 + [0.11] * 500)
    assert (gate.floor_ms, gate.level_ms()) == (0.1, 0.1)


def test_a_figure_is_paired_with_the_clock_at_its_own_bursts():
    session = replaying([burst(9, yardstick_ms=0.09)] * 3 + [burst(10)] * 30)
    gate = NoiseGate()
    bursts = [gate.run(session, "", [Plan(0, 10, 12)], 0)[0] for _ in range(33)]
    assert [gate.level_beside(bursts, ms) for ms in (9, 10)] == [0.09, 0.1]


@linux
def test_every_core_in_use_is_visited_and_the_process_stays_free():
    allowed = os.sched_getaffinity(0)
    assert on_cores_in_use(len(allowed), lambda: os.sched_getaffinity(0)) == {core: {core} for core in allowed}
    assert 0 < len(on_cores_in_use(1, lambda: 0)) <= len(allowed)
    assert os.sched_getaffinity(0) == allowed


@linux
def test_only_a_large_model_is_gauged_and_the_gauge_is_no_part_of_its_memory():
    large = built("onnx", lambda net: net.dense(net.input((1, 2048)), 2048), path="large.onnx")
    small, large = (edgemeter.measure(path, duration=0.05) for path in (conv("onnx"), large))
    assert (small.memory_yardstick_ms, large.memory_yardstick_ms > 0) == (None, True)
    assert small.peak_memory_mb < 8 < small.runtime_memory_mb < 32


def test_evaluate_says_when_the_memory_has_slowed():
    stored = edgemeter.Predictor.load(ONNXRUNTIME_2)._stored
    predictor = edgemeter.Predictor("gauged", replace(stored, memory_yardstick_ms=0.05))
    measured = edgemeter.Measurement(model=conv("onnx"), setup=stored.setup, latency_ms=1, statistic="median")
    calm, slowed = (edgemeter.evaluate(predictor, [replace(measured, memory_yardstick_ms=ms)]) for ms in (0.055, 0.08))
    assert [any("memory is 60% slower" in each for each in found.warnings) for found in (calm, slowed)] == [False, True]
