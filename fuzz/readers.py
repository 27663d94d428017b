"""Coverage-guided fuzzing of the readers that we wrote, with atheris.

python fuzz/readers.py tflite -max_total_time=600
"""

import contextlib
import json
import os
import sys
import tempfile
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
    from edgemeter.records.errors import InternalError
    from edgemeter.runtimes.log_files import read_log

SHARED = Path(__file__).resolve().parents[2] / "shared"
LOGS = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "logs"
PHONE = Predictor.load("cortexA76cpu_tflite21")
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
