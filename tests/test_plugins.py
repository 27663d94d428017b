"""The example plug-in, installed by pip, and plug-ins that are broken."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import LITERT, conv

import edgemeter

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")  # pip builds in the tree
    install = ["pip", "install", "--quiet", "--no-deps", "--target", folder / "site", source]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    return folder / "site"


def run(site, *words):
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-m", "edgemeter", *words, "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr and "internal error" not in done.stderr
    return done.returncode, list(map(json.loads, done.stdout.splitlines())), done.stderr


def one(site, *words):
    status, records, errors = run(site, *words)
    assert status == 0, errors
    (record,) = records
    return record


def test_plugins_lists_ours_and_the_examples(site):
    listed = [(each["kind"], each["name"], each["package"]) for each in run(site, "plugins")[1]]
    added = [("runtime", "numpy"), ("format", "toy"), ("transport", "nice")]
    assert [each[:2] for each in listed if each[2] == "edgemeter-toy"] == added
    others = [each for each in listed if each[2] != "edgemeter-toy"]
    assert others == [(each.kind, each.name, each.package) for each in edgemeter.plugins()]
    assert {("runtime", "litert"), ("format", "onnx"), ("transport", "ssh")} < {each[:2] for each in listed}


def test_the_example_reads_measures_and_builds(site, cli):
    one(site, "example", "net.toy")
    edgemeter.example("net.tflite")
    described = one(site, "inspect", "net.toy")
    assert (described["format"], described["macs"]) == ("toy", edgemeter.inspect("net.tflite").macs)
    device = f"nice://5?python={sys.executable}"
    measured = one(site, "measure", "net.toy", "--device", device, "--profile", "--duration", "50ms")
    assert (measured["setup"]["runtime"], measured["setup"]["device"]) == ("numpy", "nice://5")
    assert len(measured["layers"]) == described["ops"]
    one(site, "build", "--runtime", "numpy", "--budget", "10s", "-o", "numpy.predictor")
    own, other = (one(site, "predict", name, "--predictor", "numpy.predictor") for name in ("net.toy", "net.tflite"))
    assert (own["unsupported"], own["setup"]["runtime"]) == ([], "numpy")
    convolutions = [[k["latency_ms"] for k in each["kernels"] if "conv" in k["op"].lower()] for each in (own, other)]
    assert len(convolutions[0]) == 23 and convolutions[1] == pytest.approx(convolutions[0], rel=0.05)

    assert "Install that format's plug-in" in cli("predict", "net.tflite", "--predictor", "numpy.predictor").error
    assert "install its format's plug-in" in cli("inspect", "net.toy").error


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"nodes"', b'"notes"', "not a whole list of tensors"),
        (b'"strides": [2, 2]', b'"strides": [2]', "has a window that does not fit"),
        (b'"groups": 1}', b'"groups": 0}', "groups below 1"),
        (b'"axes": [', b'"axes": ["rows", ', "has an invalid attribute"),
    ],
)
def test_a_plugins_graph_is_verified(site, old, new, cause):
    one(site, "example", "net.toy")
    Path("net.toy").write_bytes(Path("net.toy").read_bytes().replace(old, new))
    status, (record,), _ = run(site, "predict", "net.toy", "--predictor", LITERT)
    assert status == 1 and "the Toy model is cut short or damaged" in record["error"] and cause in record["error"]


def test_a_broken_plugin_is_named_and_stops_nothing_else(tmp_path):
    (record := tmp_path / "site" / "bad-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: bad\nVersion: 1\n")
    points = "absent = nowhere:RUNTIME\nlitert = os:sep\nplain = os:sep\nquits = quits:RUNTIME\n"
    (record.parent / "quits.py").write_text("raise SystemExit('needs a licence')")
    (record / "entry_points.txt").write_text(f"[edgemeter.runtimes]\n{points}")
    status, listed, _ = run(record.parent, "plugins")
    errors = [each["error"] for each in listed if each["package"] == "bad"]
    causes = ["does not load (ModuleNotFoundError", "edgemeter has one of that name too", "os:sep is not a Runtime"]
    causes += ["needs a licence"]
    assert status == 1 and [cause in error for cause, error in zip(causes, errors, strict=True)] == [True] * 4
    model = conv("tflite")
    assert one(record.parent, "measure", model, "--duration", "10ms")["setup"]["runtime"] == "litert"
    assert "Upgrade or uninstall bad" in run(record.parent, "measure", model, "--runtime", "absent")[2]


@pytest.mark.parametrize(
    ("flag", "name"), [("--runtime", "ncnn2"), ("--device", "telnet://pi"), ("--device", "local:x")]
)
def test_an_unknown_name_is_an_error(cli, flag, name):
    result = cli("measure", conv("tflite"), flag, name)
    assert result.status == 2 and name in result.error
