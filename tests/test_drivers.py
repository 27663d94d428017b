"""Runtimes and log parsers that another package adds through the public Driver, Program and LogParser."""

import sys
from pathlib import Path

import pytest
from helpers import conv
from test_plugins import one, run

PLUGIN = r"""
import re
from edgemeter import Measurement, Setup
from edgemeter.extend import Driver, Layer, LogParser, Program, RunError, Runtime

class Counted(Driver):
    '''A machine that writes a million elements each millisecond, fuses nothing, and lacks the op `sin`.'''

    def load(self, model):
        if any(node.op == "sin" for node in model.graph.nodes):
            raise RunError(model.graph.name, "it has no sin", "Use another op")
        return [Layer(n.name, n.op.value, 0.01 + sum(t.size for t in n.outputs) / 1e6) for n in model.graph.nodes]

    def time(self, model, runs):
        return self.measurement([sum(layer.latency_ms for layer in model)] * runs.count)

    def profile(self, model, runs):
        return self.measurement([1], layers=tuple(model))

def read(name, text):
    ms = float(re.search(r"took (\S+) ms", text)[1])
    return [Measurement(model=name, setup=Setup(runtime="stopwatch"), latency_ms=ms, statistic="mean")]

PARSER = LogParser("stopwatch", read, stages=["stopwatch started", "took .* ms"])

class Stopwatch(Program):
    parser = PARSER

    def arguments(self, call):
        return [call.path, str(call.runs.count)]

COUNTED = Runtime(name="counted", formats=("tflite",), driver="added:Counted")
STOPWATCH = Runtime(name="stopwatch", formats=("onnx",), driver="added:Stopwatch", program="stopwatch")
"""
POINTS = """
[edgemeter.runtimes]
counted = added:COUNTED
stopwatch = added:STOPWATCH
[edgemeter.logs]
stopwatch = added:PARSER
"""


@pytest.fixture
def site(tmp_path):
    (record := tmp_path / "site" / "added-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: added\nVersion: 1\n")
    (record / "entry_points.txt").write_text(POINTS)
    (record.parent / "added.py").write_text(PLUGIN)
    return record.parent


def test_a_driver_alone_is_measured_and_built(site):
    one(site, "example", "net.tflite")
    measured = one(site, "measure", "net.tflite", "--runtime", "counted", "--profile")
    assert measured["setup"]["runtime"] == "counted" and measured["model"] == "net.tflite"
    assert measured["latency_ms"] == pytest.approx(sum(layer["latency_ms"] for layer in measured["layers"]))
    one(site, "build", "--runtime", "counted", "--budget", "10s", "-o", "counted.predictor")
    predicted = one(site, "predict", "net.tflite", "--predictor", "counted.predictor")
    assert predicted["latency_ms"] == pytest.approx(measured["latency_ms"], rel=0.3)


@pytest.mark.skipif(sys.platform == "win32", reason="a program is started by a POSIX shell")
def test_a_benchmark_program_is_started_and_its_logs_are_read(site):
    program = Path("stopwatch")
    program.write_text('#!/bin/sh\n[ -s "$1" ] && echo stopwatch started && echo took $2.5 ms\n')
    program.chmod(0o755)
    measured = one(site, "measure", conv("onnx"), "--runtime", "stopwatch", "--binary", "./stopwatch")
    assert (measured["latency_ms"], measured["setup"]["runtime"]) == (10.5, "stopwatch")
    Path("two.log").write_text("stopwatch started\ntook 3 ms\nstopwatch started\ntook 4 ms\n")
    assert [each["latency_ms"] for each in run(site, "import", "two.log")[1]] == [3, 4]
    assert {"kind": "log", "name": "stopwatch", "package": "added", "error": None} in run(site, "plugins")[1]
