"""`quantize` beside each runtime's own defaults, on pretrained models with photographs and English sentences.

Both sides get the same samples. They are judged on further ones, which neither calibration nor the search has seen.
"""

import argparse
import pydoc_data.topics
import random
import re
import sys
import time
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import edgemeter
from edgemeter.formats.extras import need, quietly
from edgemeter.formats.torch.named import build
from edgemeter.prepare.quantization.agreement import agreement, task_of
from edgemeter.prepare.running import reference_of

MODELS = {
    "timm:resnet18.a1_in1k": {},
    "hf:sentence-transformers/all-MiniLM-L6-v2": {"sequence": 32},
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english": {"sequence": 32},
}
PHOTOGRAPHS = "astronaut chelsea coffee rocket camera clock coins brick grass gravel hubble_deep_field"
GIVEN, FRESH, WANTED = 200, 200, 0.98
missed = []


def samples_for(name, dims):
    """Crops of the photographs in scikit-image, or sentences of Python's own reference manual."""
    from edgemeter.formats.input_shapes import with_dims

    built, draw = build(name, with_dims(None, dims) or {}, "none"), random.Random(0)
    if built.tokenize:
        text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
        lines = draw.sample(sorted(set(re.findall(r"[A-Z][a-z, ]{40,200}\.", text))), GIVEN + FRESH)
        return [
            {key: value for key, value in built.tokenize(line).items() if key in built.example_inputs} for line in lines
        ]
    photographs = [Image.fromarray(getattr(skimage.data, each)()).convert("RGB") for each in PHOTOGRAPHS.split()]
    mean, deviation = (np.array(each.split(","), np.float32) for each in built.pixels.split("/"))
    found = []
    for photograph in draw.choices(photographs, k=GIVEN + FRESH):
        side = draw.randint(min(photograph.size) // 2, min(photograph.size))
        left, top = (draw.randint(0, size - side) for size in photograph.size)
        crop = photograph.resize((224, 224), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        found.append({"x": ((np.asarray(crop, np.float32) / 255 - mean) / deviation).transpose(2, 0, 1)[None]})
    return found


def by_onnx_runtime(source, output, samples):
    rows = iter(samples)
    reader = type("Reader", (), {"get_next": lambda _: next(rows, None)})()
    need("onnxruntime.quantization", "the baseline").quantize_static(source, output, reader)


def by_litert(source, output, samples):
    quantizer = need("litert_quantizer.quantizer", "the baseline").Quantizer(str(source))
    quantizer.load_quantization_recipe(need("litert_quantizer.recipe", "the baseline").static_wi8_ai8())
    ranges = quantizer.calibrate({"serving_default": samples})
    output.write_bytes(quantizer.quantize(ranges).quantized_model)


def agreed(original, path, samples):
    from edgemeter.prepare.checking import FailedCheck
    from edgemeter.prepare.running import check_file

    outputs = []
    try:
        check_file(samples, edgemeter.load(path), float("inf"), [], outputs)
    except FailedCheck:
        return 0.0
    return agreement(task_of(original), samples.results, outputs)


def judge(name, dims, ending, folder):
    paths = {
        kind: folder / f"{name.replace(':', '/').split('/')[-1]}.{kind}.{ending}"
        for kind in ("float", "theirs", "ours", "search")
    }
    if not paths["float"].exists():
        edgemeter.convert(name, paths["float"], dims=dims)
    original = edgemeter.load(paths["float"])
    samples = [{t.name: each[t.name].astype(t.dtype) for t in original.inputs} for each in samples_for(name, dims)]
    given, fresh = samples[:GIVEN], reference_of(original, [list(each.values()) for each in samples[GIVEN:]], FRESH)
    if not paths["theirs"].exists():
        with quietly():
            (by_onnx_runtime if ending == "onnx" else by_litert)(paths["float"], paths["theirs"], given)
    theirs = agreed(original, paths["theirs"], fresh)
    print(f"{name}, {ending}, {task_of(original)}: the runtime's defaults agree on {theirs:.1%}", flush=True)
    for kind, options in (("ours", {"tolerance": float("inf")}), ("search", {"min_agreement": WANTED})):
        start = time.perf_counter()
        try:
            found = edgemeter.quantize(paths["float"], paths[kind], data=given, **options)
        except edgemeter.EdgemeterError as error:
            print(f"  {kind}: {error.cause}", flush=True)
            missed.append(f"{name} {ending} {kind}")
            continue
        seconds, ours = time.perf_counter() - start, agreed(original, paths[kind], fresh)
        kept = sum(each.layers for each in found.layer_errors if each.in_float)
        print(
            f"  {kind}: {found.check.agreement:.1%} held out, {ours:.1%} on fresh ones; {seconds:.0f} s; "
            f"{found.calibration}; {kept} of {sum(each.layers for each in found.layer_errors)} layers in float; "
            f"{(found.latency_after_ms or 0) / (found.latency_before_ms or 1):.2f} of the float model's time",
            flush=True,
        )
        missed.extend([f"{name} {ending}"] * (ours < theirs if kind == "ours" else found.check.agreement < WANTED))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks/quantizing"))
    parser.add_argument("--formats", nargs="+", default=["onnx", "tflite"])
    parser.add_argument("models", nargs="*", default=list(MODELS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        for ending in options.formats:
            judge(name, MODELS.get(name, {}), ending, options.folder)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)
