"""ncnn on the CPU, with its default options. A model with no `.bin` runs on zeros, as in ncnn's own benchmark."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import ncnn

_AS_STORED = 1  # a way to extract a blob. Between layers, channels are packed, and often in float16
_PASS_THROUGH = "7767517\n2 2\nInput in 0 1 in\nReLU same 1 1 in out 0=1.0\n"


class Model:
    def __init__(self, source: str | bytes, options: dict[str, Any]) -> None:
        self.options = options
        self.is_probe = options.get("is_probe")
        self.net = ncnn.Net()
        if self.is_probe:  # ncnn copies an output that is in a pool of its own
            self.pool = ncnn.UnlockedPoolAllocator()
            self.pool.set_size_compare_ratio(0)
        self.net.opt.num_threads = options["threads"]
        self.net.opt.use_vulkan_compute = False
        text = (source if isinstance(source, bytes) else Path(source).read_bytes()).decode("utf-8-sig")
        kinds = {line.split()[0] for line in text.strip().splitlines()[2:] if line.strip()}
        if unknown := sorted(kind for kind in kinds if ncnn.layer_to_index(kind) < 0):  # older releases crash on these
            raise ValueError(f"it has no layer {unknown[0]}")
        if self.net.load_param_mem(text):
            raise ValueError("it refused a layer of the .param file")
        weights = [os.path.join(os.path.dirname(source), name) for name in options["external_files"]]
        if self.net.load_model(weights[0] if weights else ncnn.DataReaderFromEmpty()):
            raise ValueError("the .bin file does not fit the .param file")
        self.outputs, self.threads_in_use = list(self.net.output_names()), self.net.opt.num_threads

    def feed(self) -> None:
        self.inputs = {}
        for spec in self.options["inputs"]:
            # A Mat does not keep its array alive, so the array needs a name until it is cloned into aligned channels.
            array = self.options["make_input"](spec)[0].copy()
            mat = ncnn.Mat(array).clone()
            self.inputs[spec["name"]] = _as_stored(mat) if self.is_probe else mat

    def _extractor(self) -> Any:
        extractor = self.net.create_extractor()
        for name, mat in self.inputs.items():
            extractor.input(name, mat)
        return extractor

    def run(self) -> None:
        extractor = self._extractor()
        if self.is_probe:
            extractor.set_blob_allocator(self.pool)
        for name in self.outputs:
            status = extractor.extract(name, ncnn.Mat(), _AS_STORED) if self.is_probe else extractor.extract(name)[0]
            if status:
                raise ValueError(f"computing {name} failed with status {status}")

    def delegation(self) -> None:
        return None

    def profile(self, runs: int) -> Any:
        raise ValueError("its Python package has no profiler")

    def shapes(self, names: list[str]) -> dict[str, tuple[list[int], str]]:
        blobs = {blob.name for blob in self.net.blobs()}
        extractor = self._extractor()
        extractor.set_light_mode(False)
        found = {name: extractor.extract(name) for name in names if name in blobs}
        return {
            name: ([1, *mat.numpy().shape], "float32")
            for name, (status, mat) in found.items()
            if not (status or mat.empty())
        }


def _as_stored(mat: Any) -> Any:
    """As one layer hands it to the next."""
    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_vulkan_compute = False
    net.load_param_mem(_PASS_THROUGH)
    net.load_model(ncnn.DataReaderFromEmpty())
    with net.create_extractor() as extractor:
        extractor.input("in", mat)
        return extractor.extract("out", _AS_STORED)[1]
