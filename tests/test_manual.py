"""The manual's commands and Python run as they are written, on small files of the names that they use."""

import glob
import io
import json
import os
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from decoders import gguf_file, llama_tool, one_billion
from helpers import LITERT, conv, need_part, node, onnx_file, random_candidate, weights
from PIL import Image
from replays import benchmark_model, sysfs
from servers import SSHD, Sshd
from speech import voice, whisper_config
from tf_models import mobilenet_v2, noise, saved, tf, v1

import edgemeter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

LOG = """STARTING!
Graph: [model.tflite]
Running benchmark for at least 1 iterations and at least 0.5 seconds but terminate if exceeding 150 seconds.
count=20 first=9000 curr=5000 min=4900 max=9000 avg=5200 std=800

Running benchmark for at least 50 iterations and at least 1 seconds but terminate if exceeding 150 seconds.
count=200 first=5000 curr=5000 min=4900 max=5200 avg=5000 std=50

Inference timings in us: Init: 1000, First inference: 9000, Warmup (avg): 5200, Inference (avg): 5000
"""
# Long runs are cut short, and a phone is played by this machine. Tuning and Ray have tests of their own.
STAND_INS = {
    r"--budget \d+m": "--budget 10s",
    r"--sustain \d+m": "--sustain 0.2",
    r"--tune-trials \d+| --ray \S+": "",
    r"--cpus 4-5": "--cpus 0",
    r"adb://\S*": "local?sysfs={folder}/sys",
    r"^adb .*\| ": "",
    r"^edgemeter (measure|evaluate|calibrate|quantize|(explain|compare)(?=.*--device))": r"\g<0> --duration 0.02",
    r"--min-agreement \S+": "--min-agreement 0.5",
    r"quantize timm:resnet18": "quantize timm:test_resnet --random-weights --dim side=32",
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands_in(page):
    return [
        line for block in blocks(page, "sh") for line in block.splitlines() if re.search(r"(^|\| )edgemeter ", line)
    ]


def detector():
    x = tf.identity(v1.placeholder(tf.float32, (1, 32, 32, 3), name="image"), "decode")
    logits = tf.reduce_mean(tf.nn.conv2d(x, noise(3, 3, 3, 4), 1, "SAME"), (1, 2), name="logits")
    with tf.name_scope("Postprocessor"):
        tf.nn.softmax(logits)


def residual(blocks):
    net = edgemeter.Network()
    x = net.conv(net.input(64, 64), 32, 3, activation="relu")
    for _ in range(blocks):
        x = net.add(x, net.conv(net.conv(x, 64, activation="relu"), 32))
    return net


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("manual"))
        patch.setenv("EDGEMETER_HOME", str(folder / "home"))
        for name in ("models", "images", "bin"):
            os.mkdir(name)
        nets = [random_candidate(seed, 3) for seed in range(12)]
        for path, net in zip(
            ("model.tflite", "model.onnx", "models/a.tflite", "models/b.tflite", "models/c.onnx"), nets, strict=False
        ):
            edgemeter.convert(net, path)
        for net in nets:
            Path(f"{net.name}.json").write_text(json.dumps(net.ir))
        times = {net.name: 1 + edgemeter.inspect(net).macs / 1e6 for net in nets}
        for name, factor in (("times.csv", 1), ("measured.csv", 1), ("predicted.csv", 1.5)):
            Path(name).write_text(
                "model,latency_ms\n" + "".join(f"{key}.json,{ms * factor:.4f}\n" for key, ms in times.items())
            )
        lines = ({"id": net.name, "graph": net.ir, "myriadvpu_openvino2019r2": times[net.name]} for net in nets)
        Path("networks.jsonl").write_text("\n".join(map(json.dumps, lines)))
        for name in ("here.predictor", "other.predictor", "P"):
            shutil.copy(LITERT, name)
        for name in ("benchmark.log", "benchmark_model.log", "other.log", "run.log"):
            Path(name).write_text(LOG)
        for name, delegate in (("model.json", None), ("before.json", None), ("after.json", "none")):
            edgemeter.measure("model.tflite", delegate=delegate, duration=0.02, profile=True, output=name)
        for name, blocks in (("main.onnx", 2), ("branch.onnx", 3), ("detector.onnx", 2), ("classifier.onnx", 1)):
            edgemeter.convert(residual(blocks), name)
        onnx_file(
            [node("MatMul", ["x", "w"], ["y"])],
            {"x": [1, "sequence", 8]},
            constants={"w": weights(8, 8)},
            path="bert.onnx",
        )
        torch.export.save(torch.export.export(torch.nn.Linear(8, 8), (torch.ones(1, 8),)), "model.pt2")
        conv("tflite", precision="int8", path="int8.tflite")
        gguf_file()
        one_billion("llama")
        whisper_config()
        voice()
        for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8)):
            Image.fromarray(pixels).save(f"images/{index}.png")
        with tf.Graph().as_default() as graph, v1.Session() as session:
            detector()
            ends = ({name: graph.get_tensor_by_name(f"{name}:0")} for name in ("image", "logits"))
            v1.saved_model.simple_save(session, "saved_model", *ends)
        shutil.copy(saved(detector, "frozen.pb"), "ssd.pb")
        with tarfile.open("mobilenet_v2_1.0_224.tgz", "w:gz") as archive:
            archive.add(saved(mobilenet_v2, "mobilenet.pb"))
        Path("config.py").write_text("def preprocess(graph):\n    graph.collapse('Postprocessor', 'NMS_TRT')\n")
        Path("bin/adb").write_text("#!/bin/sh\necho List of devices attached\n")
        Path("bin/adb").chmod(0o755)
        sysfs(clusters=(("0", 1785600), ("1", 2419200))[: os.cpu_count()])
    return folder


@pytest.fixture
def workspace(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    benchmark_model()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LOG.encode())))


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.name)
def test_commands(cli, page, workspace, tmp_path, tmp_path_factory, monkeypatch, request):
    stand_ins = dict(STAND_INS)
    if "ssh://" in "".join(commands_in(page)):
        need_part(None if SSHD else "sshd is missing")
        request.addfinalizer((sshd := Sshd(tmp_path_factory.mktemp("sshd"))).kill)
        monkeypatch.setenv("PATH", sshd.path)
        stand_ins[r"ssh://\S+"] = lambda found: shlex.quote(f"{sshd.device}-{found[0][-1]}")
    if page.name == "language.md":
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(llama_tool('llama-bench')).parent}")
    if "edgemeter example model.tflite" in page.read_text():
        os.remove("model.tflite")
    for line in commands_in(page):
        for written, used in stand_ins.items():
            line = re.sub(written, used, line)
        words = shlex.split(line.replace("{folder}", str(tmp_path)), comments=True)[1:]
        result = cli(*(each for word in words for each in (sorted(glob.glob(word)) if "/*" in word else [word])))
        is_unproven = "here.predictor" in line and "never timed; measure the model" in result.err  # built in haste
        assert result.status == 3 * (is_unproven or "# exits with 3" in line), f"{line}\n{result.err}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python(page, workspace):
    class Either(torch.nn.Module):
        def forward(self, x):
            return torch.relu(x * 2.0)

    known = {"edgemeter": edgemeter, "torch": torch, "predictor": edgemeter.Predictor.load(LITERT), "module": Either()}
    known |= {"token_ids": torch.ones(1, 8, dtype=torch.int64), "image": noise(1, 32, 32, 3)}
    for block in blocks(page, "python"):
        exec(block, known)


def test_links_lead_somewhere():
    def anchors(page):
        return {
            re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
        }

    links = [
        (page, *link)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    targets = [(page.parent / file if file else page, anchor) for page, file, anchor in links]
    assert [
        (path.name, anchor) for path, anchor in targets if not path.exists() or (anchor and anchor not in anchors(path))
    ] == []
