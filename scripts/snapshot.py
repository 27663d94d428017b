"""Stores the kernels and predictions of many models on every stored predictor, or compares them with a stored set.

    python scripts/snapshot.py write before.json
    python scripts/snapshot.py diff before.json [--within 0.01]

It uses only the public functions, so with PYTHONPATH it also runs on an older checkout.
"""

import argparse
import json
import lzma
import math
import runpy
import sys
import tempfile
from itertools import islice
from pathlib import Path

import edgemeter

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
# Sizes for the dimensions that these files leave free.
SHAPES = {
    "ppocr_v3_det.onnx": {"x": (1, 3, 96, 128)},
    "silero_vad.onnx": {"input": (1, 576), "state": (2, 1, 128)},
    "tiny_gpt2_past.onnx": {"input_ids": (1, 8), "attention_mask": (1, 12), "past_0": (2, 1, 4, 4, 8)},
    "fsrcnn_x2.pb": {"": (1, 32, 32, 1)},
    "mtcnn.pb": {"input": (64, 64, 3), "min_size": (), "factor": ()},
    "regression_checkpoint": {"X": (16,)},
    "detext_tiny_bert_savedmodel": dict.fromkeys(("input_mask", "input_type_ids", "input_word_ids"), (1, 16)),
}


def read(paths, scratch):
    """Each model's name, and its Graph or the error that reading it gives."""
    for path in paths:
        if path.suffix == ".xz":
            (unpacked := scratch / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
            path = unpacked
        try:
            yield path.name, edgemeter.load(path, input_shapes=SHAPES.get(path.name))
        except edgemeter.EdgemeterError as error:
            yield path.name, error


def models(scratch, more):
    yield from read(sorted([*SHARED.glob("models/*/*"), *sorted(SHARED.glob("data/graphs/*.xz"))[::3], *more]), scratch)
    to_ir = runpy.run_path(SHARED / "data/nn-meter-bench/to_jsonl.py")["to_ir"]
    for family in sorted(SHARED.glob("data/nn-meter-bench/graphs/*.xz")):
        with lzma.open(family) as lines:
            yield from ((entry["id"], to_ir(entry["nodes"])) for entry in map(json.loads, islice(lines, 3)))


def described(predictor, model):
    if isinstance(model, edgemeter.EdgemeterError):
        return {"error": model.cause}
    try:
        found = predictor.predict(model)
    except edgemeter.EdgemeterError as error:
        return {"error": error.cause}
    return {
        "ms": [found.latency_ms, found.low_ms, found.high_ms],
        "kernels": sorted([kernel.name, kernel.op, sorted(kernel.fused)] for kernel in found.kernels),
        "free": found.free,
        "unsupported": sorted(found.unsupported),
    }


def snapshot(more):
    paths = [*ROOT.glob("src/edgemeter/predictor/shipped/*.predictor"), *ROOT.glob("tests/fixtures/*.predictor")]
    predictors = list(map(edgemeter.Predictor.load, sorted(paths)))
    with tempfile.TemporaryDirectory() as scratch:
        return {
            f"{name} on {predictor.name}": described(predictor, model)
            for name, model in models(Path(scratch), more)
            for predictor in predictors
        }


def change(old, new, within):
    """In words, or None. With a tolerance, only the latency counts."""
    if "error" in old or "error" in new:
        return (
            None if old.keys() == new.keys() else f"{old.get('error', 'predicted')} -> {new.get('error', 'predicted')}"
        )
    if not math.isclose(old["ms"][0], new["ms"][0], rel_tol=within or 1e-9):
        return f"{old['ms'][0]:.4g} ms -> {new['ms'][0]:.4g} ms"
    if within:
        return None
    if not all(map(math.isclose, old["ms"], new["ms"])):
        return "another interval"
    return " and ".join(f"other {key}" for key in ("kernels", "free", "unsupported") if old[key] != new[key]) or None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "diff"])
    parser.add_argument("file", type=Path)
    parser.add_argument("models", type=Path, nargs="*", help="more models")
    parser.add_argument("--within", type=float, default=0, help="the relative change in latency to let pass")
    options = parser.parse_args()
    if not SHARED.is_dir():
        sys.exit(f"The real models are not at {SHARED}.")
    new = snapshot(options.models)
    if options.action == "write":
        options.file.write_text(json.dumps(new))
        print(f"{len(new):,} predictions stored")
        return
    old = json.loads(options.file.read_text())
    changes = {key: change(old[key], new.get(key, {"error": "not tried"}), options.within) for key in old}
    changed = [f"{key}: {words}" for key, words in changes.items() if words]
    print(*changed, f"{len(changed):,} of {len(old):,} predictions changed", sep="\n")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
