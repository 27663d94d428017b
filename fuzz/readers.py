"""Coverage-guided fuzzing of the readers that we wrote, with atheris.

python fuzz/readers.py tflite -max_total_time=600
"""

import contextlib
import json
import os
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import atheris

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

with atheris.instrument_imports(include=["edgemeter"]):
    import edgemeter
    from edgemeter.formats.language.sizes import Sizes
    from edgemeter.formats.language.writer import write_gguf
    from edgemeter.formats.reading import read_bytes
    from edgemeter.formats.table import read_table
    from edgemeter.formats.writing import new_builder, write_model
    from edgemeter.predicting.predictor import Predictor
    from edgemeter.prepare.quantization.labels import labels_for
    from edgemeter.records.errors import InternalError
    from edgemeter.runtimes.log_files import read_log

SHARED = Path(__file__).resolve().parents[2] / "shared"
LOGS = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "logs"
PHONE = Predictor.load("cortexA76cpu_tflite21")
PT2_GRAPH = "models/model.json"
DECODER = Sizes("qwen3moe", 1, 32, 32, 2, 1, 16, 8, experts=2, active_experts=1)


def model(data):
    PHONE.predict(read_bytes("model", data))


def ir(data):
    with contextlib.suppress(ValueError, RecursionError):
        document = json.loads(data)
        return PHONE.predict(document)


def table(data):
    Path("table.csv").write_bytes(data)
    read_table("table.csv")


def config(data):
    Path("config").mkdir(exist_ok=True)
    Path("config/config.json").write_bytes(data)
    PHONE.predict("hf:config", prompt_tokens=4, new_tokens=2)


def small_configs():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    more = {"vocab_size": 100, "sliding_window": 8, "num_experts": 2, "num_experts_per_tok": 1, "head_dim": 32}
    kinds = ("llama", "gemma3_text", "gemma3n_text", "qwen3_moe", "qwen3_next", "lfm2", "mamba2", "whisper", "t5")
    return [json.dumps({"model_type": kind, **sizes, **more}).encode() for kind in kinds]


@cache
def pt2_members():
    import torch

    layers = torch.nn.Conv2d(2, 2, 3), torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.Linear(8, 2)
    torch.export.save(torch.export.export(torch.nn.Sequential(*layers), (torch.ones(1, 2, 6, 6),)), "tiny.pt2")
    with zipfile.ZipFile("tiny.pt2") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def pt2(data):
    """`data` stands in for the graph, since a changed archive would fail its checksum."""
    with zipfile.ZipFile("model.pt2", "w") as archive:
        for name, own in pt2_members().items():
            archive.writestr(name, data if name.endswith(PT2_GRAPH) else own)
    PHONE.predict("model.pt2")


def bundle(data):
    Path("model.litertlm").write_bytes(data)
    PHONE.predict("model.litertlm")


def small_bundle():
    from litert_lm_builder import litertlm_builder as builder

    tiny("tflite")
    made = builder.LitertLmFileBuilder()
    made.add_system_metadata(builder.Metadata(key="Purpose", value="seed", dtype=builder.DType.STRING))
    made.add_tflite_model("tiny.tflite", builder.TfLiteModelType.PREFILL_DECODE)
    with open("tiny.litertlm", "wb") as file:
        made.build(file)
    return [Path("tiny.litertlm").read_bytes()]


def labels(data):
    Path("labels.txt").write_bytes(data)
    labels_for("labels.txt", "corpus", 2, CLASSIFIER)


def tiny(ending):
    net = edgemeter.Network()
    x = net.conv(net.input(6, 6, 2), 2, 3, activation="hard_swish")
    net.softmax(net.dense(net.global_pool(net.concat([net.add(x, net.depthwise(x)), net.max_pool(x, 1)])), 2))
    return [
        json.dumps(net.ir).encode()
        if ending == "json"
        else Path(edgemeter.convert(net, f"tiny.{ending}").output).read_bytes()
    ]


def small_net(model_format):
    net = new_builder(model_format)
    x = net.conv(net.input(net.image(2, (6, 6))), 2, 3)
    net.dense(net.reshape(net.global_pool(net.concat([net.op("add", [x, net.depthwise(x, 3)]), x], 1)), (1, -1)), 2)
    return net


CLASSIFIER = read_bytes("classifier", write_model(small_net("tflite")))


def small_ort():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "tiny.ort"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(*tiny("onnx"), options, ["CPUExecutionProvider"])
    return [Path("tiny.ort").read_bytes()]


def real(pattern):
    return [path.read_bytes()[:20_000] for path in SHARED.glob(pattern)]


# Each one's reader, and its first inputs.
TARGETS = {
    "tflite": (model, lambda: tiny("tflite") + real("models/tflite/nested_while.tflite")),
    "onnx": (model, lambda: tiny("onnx")),
    "ort": (model, small_ort),
    "gguf": (model, lambda: [b"".join(write_gguf(DECODER, DECODER.decoder("Q8_0")))]),
    "ncnn": (model, lambda: [write_model(small_net("ncnn"))]),
    "pte": (model, lambda: [write_model(small_net("pte"))]),
    "pt2": (pt2, lambda: [data for name, data in pt2_members().items() if name.endswith(PT2_GRAPH)]),
    "config": (config, small_configs),
    "litertlm": (bundle, small_bundle),
    "labels": (labels, lambda: [b"0\n1\n", b"file,class\na.jpg,0\nb.jpg,1\n"]),
    "ir": (ir, lambda: tiny("json")),
    "table": (table, lambda: real("cases/*/*.csv")),
    "log": (
        lambda data: read_log("log", data),
        lambda: [
            *real("logs/*"),
            *real("cases/*/*.log"),
            *real("cases/*/*.json"),
            *map(Path.read_bytes, LOGS.iterdir()),
        ],
    ),
}


def main():
    reader, seeds = TARGETS[sys.argv[1]]
    findings = Path("build/fuzz").absolute()
    findings.mkdir(parents=True, exist_ok=True)

    def one(data):
        try:
            reader(data)
        except InternalError:
            raise
        except edgemeter.EdgemeterError:
            pass

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.mkdir("corpus")
        for index, data in enumerate(seeds()):
            Path("corpus", str(index)).write_bytes(data)
        atheris.Setup(
            [sys.argv[0], "corpus", f"-artifact_prefix={findings}/{sys.argv[1]}-", "-timeout=20", *sys.argv[2:]], one
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
