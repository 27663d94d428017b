"""`quantize` on pretrained models, beside each runtime's own defaults and the last release's.

All get the same samples, and are judged on fresh ones, which neither calibration nor the search has seen.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
from quantizing_samples import samples_for

import edgemeter
from edgemeter.formats.extras import need, quietly
from edgemeter.formats.torch.named import build
from edgemeter.prepare.checking import FailedCheck
from edgemeter.prepare.quantization.agreement import agreement, task_of
from edgemeter.prepare.running import check_file, reference_of

TEXT = {"sequence": 32}
SETS = {
    "tuning": {
        "timm:resnet18.a1_in1k": {},
        "timm:efficientnet_b0.ra_in1k": {},
        "hf:sentence-transformers/all-MiniLM-L6-v2": TEXT,
    },
    "report": {
        "timm:resnet50.a1_in1k": {},
        "timm:mobilenetv2_100.ra_in1k": {},
        "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k": {},
        "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english": TEXT,
        "hf:intfloat/e5-small-v2": TEXT,
    },
}
RELEASE = "cea1ea7"
GIVEN, FRESH, WANTED = 200, 300, 0.98
PARTS = ("defaults", "search", "speed", "rescaled")
missed = []


class Case:
    """One model in one format. What does not change with our code is kept in the folder."""

    def __init__(self, name, dims, ending, options):
        self.ending = ending
        self.folder = options.folder
        self.stem = name.replace(":", "/").split("/")[-1]
        self.float = self.path("float")
        if not self.float.exists():
            edgemeter.convert(name, self.float, dims=dims)
        self.graph = edgemeter.load(self.float)
        self.given, self.fresh = (self.folder / f"{self.stem}.{each}.npz" for each in ("given", "fresh"))
        if not self.fresh.exists():
            made = samples_for(name, dims, options.stamps, (GIVEN, FRESH))
            for path, rows in zip((self.given, self.fresh), made, strict=True):
                np.savez(path, **{key: np.stack([np.asarray(row[key]) for row in rows]) for key in rows[0]})
        self.is_cnn = sum(node.op.family == "conv" for node in self.graph.nodes) > 1
        self._reference = None

    def __str__(self):
        return f"{self.stem}, {self.ending}"

    def path(self, kind):
        return self.folder / f"{self.stem}.{kind}.{self.ending}"

    def rows(self, path):
        with np.load(path) as held:
            columns = {each.name: held[each.name].astype(each.dtype) for each in self.graph.inputs}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def agreed(self, path):
        """On the fresh samples."""
        samples = [list(row.values()) for row in self.rows(self.fresh)]
        self._reference = self._reference or reference_of(self.graph, samples, FRESH)
        outputs = []
        try:
            check_file(self._reference, edgemeter.load(path), float("inf"), [], outputs)
        except FailedCheck:
            return 0.0
        return agreement(task_of(self.graph), self._reference.results, outputs)

    def by_runtime(self):
        output = self.path("theirs")
        if not output.exists():
            with quietly():
                (by_onnx_runtime if self.ending == "onnx" else by_litert)(self.float, output, self.rows(self.given))
        return output

    def by_release(self):
        output = self.path("release")
        if not output.exists():
            self.command(released(self.folder), output, "--tolerance", "inf")
        return output

    def command(self, source, output, *options):
        """The seconds that `edgemeter quantize` of that source tree takes. It may refuse."""
        line = ["quantize", self.float, "--to", "int8", "--data", self.given, "-o", output, *options]
        start = time.perf_counter()
        ended = subprocess.run(
            [sys.executable, "-m", "edgemeter", *map(str, line)],
            env=os.environ | {"PYTHONPATH": str(source)},
            capture_output=True,
            text=True,
            check=False,
        )
        if ended.returncode and "Nothing was written" not in ended.stderr:
            raise SystemExit(ended.stderr)
        return time.perf_counter() - start


def released(folder):
    if not (folder / RELEASE).exists():
        archive = subprocess.run(["git", "archive", RELEASE, "src"], capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder / RELEASE)
    return (folder / RELEASE / "src").resolve()


def by_onnx_runtime(source, output, samples):
    rows = iter(samples)
    reader = type("Reader", (), {"get_next": lambda _: next(rows, None)})()
    need("onnxruntime.quantization", "the baseline").quantize_static(source, output, reader)


def by_litert(source, output, samples):
    quantizer = need("litert_quantizer.quantizer", "the baseline").Quantizer(str(source))
    quantizer.load_quantization_recipe(need("litert_quantizer.recipe", "the baseline").static_wi8_ai8())
    ranges = quantizer.calibrate({"serving_default": samples})
    output.write_bytes(quantizer.quantize(ranges).quantized_model)


def by_default(case, model):
    edgemeter.quantize(model, case.path("ours"), data=case.given, tolerance=float("inf"), duration=0.1)
    return case.agreed(case.path("ours"))


def defaults(case):
    theirs, release = case.agreed(case.by_runtime()), case.agreed(case.by_release())
    ours = by_default(case, case.float)
    print(f"{case}: the runtime's defaults {theirs:.1%}, the release's {release:.1%}, ours {ours:.1%}", flush=True)
    if ours < max(theirs, release, 0.9 * case.is_cnn):
        missed.append(f"the defaults on {case}")


def search(case):
    """Whether the result pays."""
    start = time.perf_counter()
    try:
        found = edgemeter.quantize(case.float, case.path("search"), data=case.given, min_agreement=WANTED, duration=0.3)
    except edgemeter.NoGain as error:
        print(f"{case}: refused after {time.perf_counter() - start:.0f} s: {error.cause}", flush=True)
        return False
    seconds = time.perf_counter() - start
    size, speed = found.bytes_after / found.bytes_before, found.latency_before_ms / found.latency_after_ms
    (change,) = (each.change for each in found.trade_offs if each.chosen)
    print(
        f"{case}: {change}; {found.check.agreement:.1%} held out, {case.agreed(case.path('search')):.1%} fresh; "
        f"{size:.2f} of the size, {speed:.2f} times as fast; {seconds:.0f} s",
        flush=True,
    )
    return size <= 0.5 and speed >= 1.3


def search_times(case):
    sources = released(case.folder), Path(edgemeter.__file__).parents[1]
    old, new = (case.command(source, case.path("timed"), "--min-agreement", WANTED) for source in sources)
    print(f"{case}: the release searches for {old:.0f} s, and we do for {new:.0f} s", flush=True)
    return old, new


def rescaled(name, case):
    """Each channel between the two convolutions of a ResNet's block is up to a thousand times another."""
    import torch

    model = build(name, {}, "pretrained").module
    torch.manual_seed(0)
    with torch.no_grad():
        for block in (each for each in model.modules() if hasattr(each, "conv2")):
            factors = 1000 ** (torch.rand(len(block.bn1.weight)) - 0.5)
            block.bn1.weight *= factors
            block.bn1.bias *= factors
            block.conv2.weight /= factors[:, None, None]
    changed = by_default(case, edgemeter.TorchModel(model, torch.zeros(case.graph.inputs[0].dims)))
    original = by_default(case, case.float)
    print(f"{case}: rescaled {changed:.1%}, the original {original:.1%}", flush=True)
    if changed < original - 2 * (original * (1 - original) / FRESH) ** 0.5:
        missed.append(f"rescaled {case}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks/quantizing"))
    parser.add_argument("--stamps", type=Path, default=Path("/usr/share/tuxpaint/stamps"))
    parser.add_argument("--formats", nargs="+", default=["onnx", "tflite"])
    parser.add_argument("--set", choices=SETS, default="report")
    parser.add_argument("--only", nargs="+", default=[""], help="Parts of the models' names.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    paid, times = [], []
    for name, dims in SETS[options.set].items():
        for ending in options.formats if any(each in name for each in options.only) else ():
            case = Case(name, dims, ending, options)
            if "defaults" in options.parts:
                defaults(case)
            if "search" in options.parts:
                paid.append(search(case))
            if "speed" in options.parts:
                times.append(search_times(case))
            if "rescaled" in options.parts and "resnet" in name:
                rescaled(name, case)
    if 3 * sum(paid) < 2 * len(paid):
        missed.append(f"only {sum(paid)} of {len(paid)} searches pay")
    if times and (ratio := np.divide(*np.sum(times, 0))) < 3:
        missed.append(f"the search is only {ratio:.1f} times as fast")
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
