"""Limits, full disks, Ctrl-C, awkward paths and other systems."""

import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import onnx
import pytest
from helpers import FIXTURES, LITERT, PHONE, conv, need_part, node, onnx_file, weights

import edgemeter
from edgemeter.formats.tflite.flatbuffer import root
from edgemeter.training.journal import Journal

EDGEMETER = [sys.executable, "-m", "edgemeter"]


def sparse(path, head, size):
    with open(path, "wb") as file:
        file.write(head)
        file.truncate(size)


def tarball(members):
    with tarfile.open("model.tgz", "w:gz") as archive:
        for name, data in members:
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))


def bomb():
    (member := tarfile.TarInfo("model.onnx")).size = 1 << 40
    Path("model.tar").write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(1024))


def many_onnx_ops():
    model = onnx.load(onnx_file([node("Relu", ["x"], ["y"])], {"x": [1]}))
    more = onnx.GraphProto(node=[node("Relu", ["x"], ["z"])]).SerializeToString()
    model.graph.MergeFromString(more * 1_100_000)
    onnx.save(model, "m.onnx")


def many_tflite_ops():
    """The list of operators is made longer in place, and the file with it."""
    data = bytearray(Path(conv("tflite")).read_bytes())
    start, _ = root(bytes(data)).tables(2)[0].span(3, 4)
    data[start - 4 : start] = (1_100_000).to_bytes(4, "little")
    Path("m.tflite").write_bytes(data + bytes(4_400_000))


PAST_A_LIMIT = {
    "large IR": (lambda: sparse("m.json", b'{"a": ' + b" " * 5000, 300 << 20), "inspect m.json", "256 MB"),
    "large ONNX": (lambda: sparse("m.onnx", b"\x08\x09\x12", 3 << 30), "weights m.onnx -o out", "2 GB"),
    "large log": (lambda: sparse("a.log", b"x" * 5000, 300 << 20), "import a.log", "256 MB"),
    "large table": (
        lambda: sparse("a.csv", b"model,latency_ms\n" * 500, 300 << 20),
        "fit a.csv -o p.predictor",
        "256 MB",
    ),
    "deep JSON": (lambda: Path("m.json").write_text('{"a":' * 200_000), "inspect m.json", "nested"),
    "many nodes": (
        lambda: Path("m.json").write_text(json.dumps({i: {"attr": {}} for i in range(1_000_001)})),
        "inspect m.json",
        "1,000,000 ops",
    ),
    "many ONNX ops": (many_onnx_ops, "inspect m.onnx", "1,000,000 ops"),
    "many TFLite ops": (many_tflite_ops, "inspect m.tflite", "1,000,000 ops"),
    "many members": (lambda: tarball((f"{i}.txt", b"") for i in range(10_001)), "measure model.tgz", "10,000 members"),
    "a bomb": (bomb, "weights model.tar -o out", "16 GB"),
    "a huge tensor": (
        lambda: onnx_file([node("Relu", ["x"], ["y"])], {"x": [1 << 16, 1 << 16]}),
        "measure model.onnx",
        "2 GB",
    ),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_limits_refuse_within_a_cap_on_memory_and_time(name):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    make, command, cause = PAST_A_LIMIT[name]
    make()
    done = subprocess.run([*EDGEMETER, *command.split()], capture_output=True, text=True, preexec_fn=cap, timeout=60)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line[:7]) == (1, "error: ")
    assert cause in line


def test_archive_members_stay_in_their_folder(tmp_path, monkeypatch):
    (private := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(private))
    data = Path(conv("onnx")).read_bytes()
    members = [("model.onnx", data), ("../../../escaped", b"x"), (f"{tmp_path}/absolute", b"x"), ("..\\escaped", b"x")]
    tarball(members)
    with zipfile.ZipFile("model.zip", "w") as archive:
        for name, held in members:
            archive.writestr(name, held)
    for archive in ("model.tgz", "model.zip"):
        assert edgemeter.weights(archive, "out").check.max_difference == 0
    assert not [path for path in tmp_path.rglob("*") if "escaped" in path.name or path.name == "absolute"]


@pytest.mark.parametrize("command", ["measure", "weights -o out", "quantize --to fp16 -o new.onnx"])
def test_external_data_stays_in_the_models_folder(cli, command):
    os.mkdir("model")
    weights(64, 64).tofile("secret")
    model = onnx.load(onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 64]}, constants={"w": weights(64, 64)}))
    onnx.external_data_helper.set_external_data(stored := model.graph.initializer[0], "../secret")
    stored.ClearField("raw_data")
    Path("model/m.onnx").write_bytes(model.SerializeToString())
    assert "secret" in cli(*command.split(), "model/m.onnx").error
    assert sorted(os.listdir()) == ["model", "model.onnx", "secret"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<HTML>", "web page"),
        (bytes(9000), "unfinished download"),
    ],
)
@pytest.mark.parametrize(
    "command",
    [
        "import F",
        "explain F",
        "fit F -o p.predictor",
        "predict MODEL --predictor F",
        "freeze F -o f.pb",
        "measure MODEL --input F",
    ],
)
def test_what_stands_in_for_any_file_is_named(cli, examples, data, cause, command):
    Path("file.bin").write_bytes(data)
    assert (
        cause
        in cli(*({"F": "file.bin", "MODEL": examples["tflite"]}.get(word, word) for word in command.split())).error
    )


def test_paths_with_spaces_other_scripts_and_capitals(cli, examples):
    (folder := Path("мои модели 模型")).mkdir()
    for ending, path in examples.items():
        shutil.copy(path, model := folder / f"شبكة 1.{ending.upper()}")
        results = [
            cli("measure", model, "--duration", "0.02", "-o", folder / "ü.JSON", "--json"),
            cli("predict", model, "--predictor", shutil.copy(LITERT, folder / "é.PREDICTOR"), "--json"),
            cli(
                "quantize", model, "--to", "fp16", "--duration", "0.02", "-o", folder / f"半.{ending.upper()}", "--json"
            ),
            cli("weights", model, "-o", folder / "мои веса", "--json"),
            cli("convert", model, "-o", folder / "ir.JSON", "--json"),
        ]
        assert [(result.status, result.records[0]["model"]) for result in results] == [(0, str(model))] * 5
        (folder / "t.CSV").write_text(f"MODEL;Latency_MS\n{model.name};1,5\n", "utf-16")
        assert cli("evaluate", "--predictor", PHONE, folder / "t.CSV", "--json").records[0]["count"] == 1


def on_a_small_disk(script, options="size=64k"):
    """Runs a shell script with a file system of its own at `disk`."""
    os.mkdir("disk")
    confined = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    mount = f"mount -t tmpfs -o {options} none disk"
    need_part(
        "no file system can be mounted here"
        if subprocess.run([*confined, mount], capture_output=True).returncode
        else None
    )
    return subprocess.run(
        [*confined, f'{mount} && e() {{ "$0" -m edgemeter "$@"; }}; {script}', sys.executable],
        capture_output=True,
        text=True,
    )


def test_a_full_disk_keeps_the_old_file_and_the_measurement(examples):
    model = examples["tflite"]
    script = "echo old > disk/m.json; cat /dev/zero > disk/rest 2>/dev/null; "
    script += f"e measure {model} --duration 0.05 --json -o disk/m.json; e weights {model} -o disk/w; "
    done = on_a_small_disk(script + "e build --budget 10s -o disk/p.predictor; ls -A disk; cat disk/m.json")
    measurement, *left = done.stdout.splitlines()
    assert json.loads(measurement)["latency_ms"] > 0
    assert left == ["m.json", "rest", "old"]
    assert done.stderr.count("cannot be written (No space left") == 3
    assert "Traceback" not in done.stderr


def test_a_full_temporary_folder_is_named():
    constants = {"w": weights(256, 256)}
    onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 256]}, constants=constants)
    done = on_a_small_disk("export TMPDIR=$PWD/disk; e quantize model.onnx --to int8 -o q.onnx")
    assert done.stderr.startswith("error: model.onnx: there is no space left in the temporary folder ")


def test_a_read_only_folder_is_refused_before_the_work(examples):
    commands = ["measure {} --duration 1h -o disk/m", "weights {} -o disk/w", "quantize {} --to int8 -o disk/q.tflite"]
    done = on_a_small_disk(
        "; ".join(f"e {each.format(examples['tflite'])}" for each in [*commands, "build -o disk/p"]), "ro"
    )
    assert [("read-only" in line) for line in done.stderr.splitlines()] == [True] * 4


_EVERY_ROUND = """
import contextlib, sys
from edgemeter.cli import main, measuring
measuring.progress = lambda _: contextlib.nullcontext(lambda share: print(file=sys.stderr, flush=True))
main(sys.argv[1:])
"""


def test_ctrl_c_keeps_what_was_measured_and_the_earlier_file(examples):
    Path("m.json").write_text("earlier")
    command = ["measure", examples["tflite"], "--duration", "1h", "-o", "m.json", "--json"]
    running = subprocess.Popen(
        [sys.executable, "-c", _EVERY_ROUND, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    for _ in range(20):  # rounds of bursts
        running.stderr.readline()
    running.send_signal(signal.SIGINT)
    out, _ = running.communicate(timeout=30)
    (kept,) = edgemeter.Measurement.load("m.json.partial1")
    assert (running.returncode, Path("m.json").read_text(), json.loads(out)["latency_ms"]) == (
        130,
        "earlier",
        kept.latency_ms,
    )
    assert any("interrupted" in warning for warning in kept.warnings)


def test_a_second_build_leaves_the_first_ones_journal_alone(cli):
    shutil.copy(FIXTURES / "litert_v1.journal", "p.predictor.journal")
    with Journal(Path("p.predictor.journal")):
        assert "another build is using it" in cli("build", "--budget", "10s", "-o", "p.predictor").error
    assert Path("p.predictor.journal").read_bytes() == (FIXTURES / "litert_v1.journal").read_bytes()


@pytest.mark.parametrize(
    ("fixture", "name", "command", "newest"),
    [
        ("litert_v1.predictor", "f", "evaluate --predictor f f", 3),
        ("measurement_v1.json", "f", "explain f", 1),
        ("litert_v1.journal", "f.predictor.journal", "build --budget 10s -o f.predictor", 2),
        ("devices_v1.toml", "home/devices.toml", "devices", 1),
    ],
)
def test_a_newer_format_says_so(cli, fixture, name, command, newest):
    os.mkdir("home")
    text = (FIXTURES / fixture).read_text()
    Path(name).write_text(
        newer := text.replace('"version":1', '"version":99', 1).replace("version = 1", "version = 99")
    )
    assert f"format 99 is newer than this release reads ({newest}). Upgrade edgemeter" in cli(*command.split()).error
    assert Path(name).read_text() == newer


_ANOTHER_SYSTEM = """
import os, platform, signal, sys
del os.sched_getaffinity, os.sched_setaffinity, signal.alarm
sys.modules["fcntl"] = None
platform.system = lambda: "Darwin"
"""


def test_without_linuxs_calls_it_works_and_says_what_it_lacks(examples):
    os.mkdir("site")
    Path("site/sitecustomize.py").write_text(_ANOTHER_SYSTEM)

    def run(*arguments):
        settings = os.environ | {"PYTHONPATH": os.path.abspath("site")}
        return subprocess.run(
            [*EDGEMETER, *arguments, examples["tflite"]], capture_output=True, text=True, env=settings
        )

    measured = run("measure", "--duration", "0.05")
    assert (measured.returncode, run("predict", "--predictor", PHONE).returncode) == (0, 0)
    assert "on Darwin, clocks, heat, memory and waits for a core are not read" in measured.stderr
    assert "Darwin cannot pin" in run("measure", "--cpus", "0").stderr
