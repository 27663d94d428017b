"""The runtime: NumPy. This file alone is copied to a device, so it imports nothing of the plug-in or of edgemeter."""

from __future__ import annotations

import json
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def _windows(x: Any, attrs: dict[str, Any]) -> Any:
    """With the axes batch, height, width, channels, and the window's two."""
    (top, left, bottom, right), (down, across) = attrs["pads"], attrs["strides"]
    (height, width), (row_gap, column_gap) = attrs["kernel"], attrs["dilations"]
    padded = np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)))
    spans = (height - 1) * row_gap + 1, (width - 1) * column_gap + 1
    return sliding_window_view(padded, spans, (1, 2))[:, ::down, ::across, :, ::row_gap, ::column_gap]


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


KERNELS: dict[str, Any] = {
    "conv": lambda attrs, x, w, b: np.tensordot(_windows(x, attrs), w, ((4, 5, 3), (1, 2, 3))) + b,
    "depthwise_conv": lambda attrs, x, w, b: np.einsum("nhwcij,ijc->nhwc", _windows(x, attrs), w[0]) + b,
    "dense": lambda attrs, x, w, b: x @ w.T + b,
    "max_pool": lambda attrs, x: _windows(x, attrs).max((4, 5)),
    "mean": lambda attrs, x: x.mean(tuple(attrs["axes"])),
    "add": lambda attrs, x, y: x + y,
    "mul": lambda attrs, x, y: x * y,
    "relu": lambda attrs, x: np.maximum(x, 0),
    "relu6": lambda attrs, x: np.clip(x, 0, 6),
    "reshape": lambda attrs, x: x,
    "softmax": lambda attrs, x: _softmax(x),
}


class Model:
    def __init__(self, source: str | bytes, options: dict[str, Any]) -> None:
        """Loads the model. Whatever it raises reaches the user as the reason why the model cannot run."""
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        self.options, self.model = options, json.loads(data.partition(b"\n")[2])
        if missing := {op for op, *_ in self.model["nodes"]} - KERNELS.keys():
            raise ValueError(f"there is no kernel for {', '.join(sorted(missing))}")
        random, shapes = np.random.default_rng(0), self.model["shapes"]
        self.values = {
            name: (random.random(shapes[name], np.float32) - 0.5) / np.float32(np.prod(shapes[name][1:])) ** 0.5
            for name in self.model["weights"]
        }

    def feed(self) -> None:
        self.values.update({spec["name"]: self.options["make_input"](spec) for spec in self.options["inputs"]})

    def run(self) -> list[tuple[str, str, float]]:
        """One inference, which is what edgemeter times."""
        values, kernels = dict(self.values), []
        for op, reads, (result,), attrs in self.model["nodes"]:
            start = perf_counter()
            y = KERNELS[op](attrs, *(values[name] for name in reads)).reshape(self.model["shapes"][result])
            values[result] = KERNELS[attrs["activation"]]({}, y) if attrs.get("activation") else y
            kernels.append((result, op, 1000 * (perf_counter() - start)))
        return kernels

    def profile(self, runs: int) -> list[list[tuple[str, str, float]]]:
        """For each run, each kernel's name, type and milliseconds. A build finds a runtime's fusions in these."""
        return [self.run() for _ in range(runs)]

    def delegation(self) -> None:
        """This runtime has no delegates."""
