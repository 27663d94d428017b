"""The seeded arrays that a model is fed, and arrays as JSON."""

from __future__ import annotations

from base64 import b64decode, b64encode
from typing import Any

import numpy as np


def make_input(spec: dict[str, Any]) -> Any:
    dtype, shape = spec["dtype"], spec["shape"]
    if "file" in spec:
        return np.array(np.load(spec["file"], allow_pickle=False), None if dtype == "string" else dtype, order="C")
    if dtype == "string":
        return np.full(shape, "word")
    random, (low, high) = np.random.default_rng(spec["seed"]), spec["range"]
    if dtype == "bool" or "int" in dtype:
        return np.asarray(random.integers(low, high, shape, dtype, endpoint=True))
    return np.asarray(low + (high - low) * random.random(shape, np.float32), dtype)


def encode_array(array: Any) -> dict[str, Any]:
    array = np.asarray(array)
    if array.dtype.kind in "OSU":
        parts = [each.encode() if isinstance(each, str) else bytes(each) for each in array.flat]
        return {"dtype": "string", "shape": array.shape, "data": [b64encode(part).decode() for part in parts]}
    return {"dtype": array.dtype.str, "shape": array.shape, "data": b64encode(array.tobytes()).decode()}


def decode_array(encoded: dict[str, Any]) -> Any:
    """Strings come back as bytes."""
    if encoded["dtype"] == "string":
        return np.array([b64decode(part) for part in encoded["data"]], object).reshape(encoded["shape"])
    return np.frombuffer(bytearray(b64decode(encoded["data"])), encoded["dtype"]).reshape(encoded["shape"])
