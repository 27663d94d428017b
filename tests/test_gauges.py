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


def replaying(replies):
    """A session that answers each call with the next reply."""
    answers = iter(replies)
    return SimpleNamespace(target=SimpleNamespace(threads=2, timeout_s=1), call=lambda *_, **__: next(answers))


def burst(ms, memory_ms=None):
    return [{"samples_ms": [ms] * 3, "before_ms": 0.1, "after_ms": 0.1, "waited_ms": 0, "memory_ms": memory_ms}]


def test_slow_memory_disturbs_a_burst_though_the_yardstick_is_calm():
    calm = [burst(10, 0.05)] * 15 + [burst(10, 0.2)] + [burst(10, 0.05)] * 15  # one reading alone proves nothing
    session = replaying(calm + [burst(15, 0.1)] * 20)
    gate = NoiseGate()
    bursts = [gate.run(session, "", [Plan(0, 10, 12, held_bytes=100 * MB)], 0)[0] for _ in range(51)]
    assert gate.quiet(bursts) == [10] * 31 + [15] * 3
    assert gate.level_ms() == 0.1


def test_each_core_is_held_to_its_own_best():
    """Core 1 is a little one."""
    session = replaying([burst(10), *[{"0": 0.1, "1": 0.3}] * 4, {"0": 0.1, "1": 0.45}])
    gate = NoiseGate()
    (timed,) = gate.run(session, "", [Plan(0, 10, 12)], 0)
    *calm, busy = (gate.core_slowdown(session) for _ in range(5))
    assert (calm, busy) == ([1] * 4, pytest.approx(1.5))
    assert [gate.quiet([gate.disturbed(timed, slowdown)]) for slowdown in (calm[0], busy)] == [[10], []]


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
