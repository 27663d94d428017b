"""How much of a runtime's profiled time, on the tuning set, is in kernels that lowering also gives.

Kernels are compared by op, since runtimes rename them. Where the runtime runs ten of an op and we have nine, nine
tenths of their time is matched. With --times, it also lists where predicted and profiled time differ most.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

import judged
import numpy as np

import edgemeter
from edgemeter.formats.onnx.ops import to_op
from edgemeter.formats.tflite import ops as tflite_ops
from edgemeter.graph.ops import OPS
from edgemeter.predicting.predictor import stored_of
from edgemeter.predictor.lowering import lower_for

TARGET = 0.98
# Ops that a runtime runs with one kernel. XNNPACK runs a pointwise convolution as a dense layer.
ALIKE = {
    "onnx": {"dense": "matmul", "depthwise_conv": "conv"},
    "tflite": {"dense": "conv", "depthwise_conv": "conv", "split": "slice", "concat": "reshape", "relu6": "relu"},
}
XNNPACK = {
    "Fully Connected": "dense",
    "Convolution": "conv",
    "Deconvolution": "conv_transpose",
    "Batch Matrix Multiply": "matmul",
    "Multiply": "mul",
    "Divide": "div",
    "Subtract": "sub",
    "Copy": "reshape",
    "Static Reshape": "reshape",
    "Clamp": "relu",
    "HardSwish": "hard_swish",
    "ApproxGELU": "gelu",
    "Constant Pad": "pad",
    "Average Pooling": "average_pool",
    "Max Pooling": "max_pool",
    "Resize Bilinear": "resize",
    "Convert": "quantize",
}
BUILTINS = {name: op for op, names in tflite_ops.ALIASES.items() for name in names.split()}


def op_of(model_format, name):
    if model_format == "onnx":
        return "reorder" if name.startswith("Reorder") else to_op("", name.removeprefix("Nhwc"))
    name = re.sub(r" \(.*", "", name)
    return XNNPACK.get(name) or BUILTINS.get(name) or OPS.get(name.lower().replace(" ", "_"), name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=judged.FORMATS, default="litert")
    parser.add_argument("--predictor", help="by default, the 10-minute one from record.py")
    parser.add_argument("--times", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    predictor = edgemeter.Predictor.load(options.predictor or options.folder / f"{options.runtime}-1t-10m.predictor")
    path, model_format = options.folder / f"{options.runtime}-profiles.json", judged.FORMATS[options.runtime]
    if not path.exists():
        models = judged.zoo_paths("tuning", options.runtime, options.folder)
        edgemeter.measure_many(models, profile=True, duration=1, output=path)
    shares, unmatched, alike = [], Counter(), ALIKE[model_format]
    for found in edgemeter.Measurement.load(path):
        graph = edgemeter.load(found.model)
        kernels = lower_for(graph, frozenset(stored_of(predictor).rules), model_format).kernels
        # ONNX Runtime changes the layout of integer images with a plain transposition.
        ours = ["transpose" if each.key.endswith("_last") else alike.get(each.op, each.op) for each in kernels]
        theirs = [alike.get(op, op) for op in (op_of(model_format, layer.op) for layer in found.layers)]
        total_ms, times = sum(layer.latency_ms for layer in found.layers), Counter()
        for op, layer in zip(theirs, found.layers, strict=True):
            times[op] += layer.latency_ms / total_ms
        missing = {op: share * max(1 - ours.count(op) / theirs.count(op), 0) for op, share in times.items()}
        unmatched.update(missing)
        shares.append(1 - sum(missing.values()))
        if options.times:
            for op, cost in zip(ours, predictor.predict(graph).kernels, strict=True):
                times[op] -= cost.latency_ms / found.latency_ms
            worst = sorted(times, key=lambda op: -abs(times[op]))[:5]
            cells = (f"{op} {-times[op]:+.1%} ({ours.count(op)}/{theirs.count(op)})" for op in worst)
            print(f"{Path(found.model).name:42}{-sum(times.values()):+6.1%} ", *cells)
    print(f"{len(shares)} files: {np.mean(shares):.1%} of the profiled time is matched, and {min(shares):.1%} at worst")
    print("unmatched:", ", ".join(f"{op} {share / len(shares):.2%}" for op, share in unmatched.most_common(8)))
    sys.exit(bool(np.mean(shares) < TARGET))


if __name__ == "__main__":
    main()
