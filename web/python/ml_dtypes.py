"""Stands in for the package, which has no wheel for WebAssembly.

`onnx` names these types as it is imported. Shapes need only their names, so each is a distinct type of opaque bytes.
"""

import numpy as np


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return np.dtype([(name, "V2" if name == "bfloat16" else "V1")])
