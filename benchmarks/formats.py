"""Whether one network gets one prediction from every format, and every shared TensorFlow model an answer.

The gap is the highest prediction over the lowest, on the worst of the four phone predictors. On a predictor built for
ONNX Runtime, Keras's MobileNetV3 differs by 42%: its ONNX export is predicted as it is, and the other forms as a better
converter would leave them.
"""

import os

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", ORT_DISABLE_TELEMETRY="1")

import argparse
import sys
from pathlib import Path

import bench_data as data

import edgemeter
from edgemeter.formats.extras import need, quietly
from edgemeter.formats.nn_meter.exporting import save_ir

TARGET = 0.03
# Sizes that the files leave open.
SHAPES = {
    "detext_tiny_bert_savedmodel": dict.fromkeys(("input_mask", "input_type_ids", "input_word_ids"), (1, 16)),
    "fsrcnn_x2.pb": {"": (1, 128, 128, 1)},
    "mtcnn.pb": {"input": (120, 160, 3), "min_size": (), "factor": ()},
    "regression_checkpoint": {"": (1,)},
}


def keras_forms(work, name):
    import keras
    import tensorflow as tf
    import tf2onnx
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    paths = {suffix: work / f"{name}.{suffix}" for suffix in ("keras", "pb", "tflite", "onnx", "savedmodel")}
    if not all(path.exists() for path in paths.values()):
        model = getattr(keras.applications, name)(weights=None, input_shape=(224, 224, 3))
        for weight in model.weights:  # a converter would drop the work of zeros and ones
            weight.assign(weight + 0.01)
        model.save(paths["keras"])
        spec = tf.TensorSpec((1, 224, 224, 3))
        model.export(paths["savedmodel"], input_signature=[spec], verbose=False)
        frozen = convert_variables_to_constants_v2(tf.function(lambda x: model(x)).get_concrete_function(spec))
        graph = frozen.graph.as_graph_def()
        paths["pb"].write_bytes(graph.SerializeToString())
        paths["tflite"].write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([frozen]).convert())
        ends = [[tensor.name for tensor in tensors] for tensors in (frozen.inputs, frozen.outputs)]
        tf2onnx.convert.from_graph_def(graph, input_names=ends[0], output_names=ends[1], output_path=paths["onnx"])
    return {suffix: edgemeter.load(path) for suffix, path in paths.items()}


def torch_forms(work, name):
    import torch

    module, inputs = need("torchvision.models", name).get_model(name).eval(), (torch.zeros(1, 3, 224, 224),)
    pt2, onnx = work / f"{name}.pt2", work / f"{name}.onnx"
    if not onnx.exists():
        torch.export.save(torch.export.export(module, inputs), pt2)
        torch.onnx.export(module, inputs, onnx, verbose=False)
    forms = {"pt2": edgemeter.load(pt2), "onnx": edgemeter.load(onnx)}
    return {"module": edgemeter.load(module, input_shapes={"": inputs[0].shape}), **forms}


NETWORKS = {
    "MobileNetV2": (keras_forms, True),
    "resnet18": (torch_forms, True),
    **dict.fromkeys(("MobileNetV3Small", "ResNet50", "DenseNet121", "EfficientNetB0"), (keras_forms, False)),
    **dict.fromkeys(("mobilenet_v3_small", "shufflenet_v2_x1_0", "squeezenet1_0"), (torch_forms, False)),
}


def agreement(work, predictors):
    met = True
    for name, (make, judged) in NETWORKS.items():
        with quietly():
            forms = make(work, name)
        save_ir(forms["onnx"], work / f"{name}.json")
        forms["IR"] = edgemeter.load(work / f"{name}.json")
        print(name + " (target 3%)" * judged)
        for predictor in predictors:
            found = {form: predictor.predict(graph) for form, graph in forms.items()}
            times = [each.latency_ms for each in found.values()]
            gap = max(times) / min(times) - 1
            met &= not judged or (gap <= TARGET and not any(each.unsupported for each in found.values()))
            cells = (f"{form} {'>=' * each.lower_bound}{each.latency_ms:.2f}" for form, each in found.items())
            print(f"  {predictor.name:28} {gap:6.1%}  ", *cells, flush=True)
    return met


def tensorflow_models(predictor):
    for path in sorted((data.SHARED / "models" / "tf").iterdir()):
        try:
            found = predictor.predict(path, input_shapes=SHAPES.get(path.name))
            print(f"{path.name}: {found.latency_ms:.3f} ms, {len(found.unsupported)} op types not priced")
        except edgemeter.EdgemeterError as error:
            print(f"{path.name}: {error.cause}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predictor", action="append", default=[], help="One more, besides the shipped ones.")
    parser.add_argument("--work", type=Path, default=data.ROOT / "build" / "benchmarks")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    predictors = [edgemeter.Predictor.load(name) for name in (*data.DEVICES, *options.predictor)]
    tensorflow_models(predictors[0])
    sys.exit(not agreement(options.work, predictors))


if __name__ == "__main__":
    main()
