"""`measure --sustain`."""

from pathlib import Path

import pytest
from decoders import gguf_file, llama_tool
from helpers import conv
from msgspec.structs import replace
from replays import sysfs

import edgemeter
from edgemeter.records.budget import Budget
from edgemeter.records.results.measurement import with_budget


def test_it_follows_the_clock_and_the_heat():
    root = sysfs(clusters=(("0", 1785600),))
    clock = root / "devices/system/cpu/cpufreq/policy0/scaling_cur_freq"
    clock.write_text("1785600\n")
    shares = []

    def heat(share):
        shares.append(share)
        if share > 0.7:
            clock.write_text("576000\n")
            (root / "class/thermal/thermal_zone0/temp").write_text("85000\n")

    asked = {"device": f"local?sysfs={root}", "duration": 0.02, "sustain": 2}
    (found,) = edgemeter.measure_many([conv("tflite")], on_progress=heat, **asked)
    first, *_, last = found.timeline
    assert [(each.clock_mhz, each.temperature_c) for each in (first, last)] == [(1785.6, 35), (576, 85)]
    assert last.seconds >= 2 and found.sustained_ms > 0 and found.sustained_start_ms > 0
    assert shares == sorted(shares)


def test_the_command_stores_it_and_a_report_plots_it(cli):
    device = f"local?sysfs={sysfs(clusters=(('0', 1785600),))}"
    result = cli(
        "measure", conv("tflite"), "--device", device, "--duration", "0.02", "--sustain", "0.3", "-o", "m.json"
    )
    assert "sustained" in result.out and "35" in result.out
    (found,) = edgemeter.Measurement.load("m.json")
    assert len(found.timeline) >= 2 and found.timeline[0].temperature_c == 35
    edgemeter.report([found], "hot.html", format="html")
    edgemeter.report(
        [replace(found, timeline=(), sustained_ms=None, sustained_start_ms=None)], "plain.html", format="html"
    )
    assert Path("hot.html").read_text().count("<svg") == Path("plain.html").read_text().count("<svg") + 2


def test_a_budget_must_hold_at_the_end():
    found = edgemeter.measure(conv("tflite"), duration=0.02, sustain=0.1)
    budget = Budget(max_ms=2 * found.max_ms)
    assert with_budget(replace(found, sustained_ms=found.latency_ms), budget).verdict == "fits"
    assert with_budget(replace(found, sustained_ms=3 * found.max_ms), budget).verdict == "over"


def test_a_language_model():
    asked = {"prompt_tokens": 8, "new_tokens": 4, "duration": 0.01, "sustain": 0.1}
    found = edgemeter.measure(gguf_file(), binary=llama_tool("llama-bench"), **asked)
    assert len(found.timeline) >= 2 and found.sustained_ms > 0


@pytest.mark.parametrize("time", ["0", "-1", "soon"])
def test_refusals(cli, time):
    assert "--sustain" in cli("measure", conv("tflite"), "--sustain", time).error
