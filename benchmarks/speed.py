"""What a prediction costs: its time against running the model, and its memory against the file's size."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import judged
from ai_edge_litert.interpreter import Interpreter
from footprint import command

import edgemeter

MAX_TIME_RATIO = 0.2


def seconds(action):
    """The second of two calls, so that each side runs with its own caches warm."""
    action()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--predictor", help="by default, the 10-minute LiteRT one from record.py")
    options = parser.parse_args()
    name = options.predictor or options.folder / "litert-1t-10m.predictor"
    predictor = edgemeter.Predictor.load(name)
    paths = {path.name: path for path in judged.model_paths("litert", options.folder)}

    mobilenet = paths["mobilenetv2_224_a100.tflite"]
    graph, runtime = edgemeter.load(mobilenet), Interpreter(str(mobilenet), num_threads=1)
    runtime.allocate_tensors()
    pairs = [(seconds(lambda: predictor.predict(graph)), seconds(runtime.invoke)) for _ in range(100)]
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    ours, theirs = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"MobileNetV2: predicting takes {ratio:.3f} of running ({ours:.2f} ms against {theirs:.2f} ms)")

    resnet = paths["resnet50_160.tflite"]
    peak = command("predict", resnet, "--predictor", name)[1] * (1 << 20)
    print(f"ResNet-50: the command peaks at {peak / 1e6:.0f} MB; the file is {resnet.stat().st_size / 1e6:.0f} MB")
    if ratio > MAX_TIME_RATIO or peak >= resnet.stat().st_size:
        sys.exit("missed a target")


if __name__ == "__main__":
    main()
