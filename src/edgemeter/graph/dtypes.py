"""The types of tensors. A Tensor holds its type's name, which for the plain types is NumPy's."""

from typing import NamedTuple


class DType(NamedTuple):
    """So many elements are stored together in so many bytes, along the last axis. A block includes its scales."""

    block_elements: int
    block_bytes: float


_PLAIN_BITS = {"bool": 8, "string": 64, "resource": 64, "variant": 64, "unknown": 32, "bfloat16": 16} | {
    f"{stem}{bits}": bits for stem in ("int", "uint", "float", "complex") for bits in (2, 4, 8, 16, 32, 64, 128)
}
BLOCK_DTYPES = {  # ggml's. Its plain types are among them, since it multiplies float32 inputs by weights of any type
    "f16": DType(1, 2),
    "bf16": DType(1, 2),
    "q4_0": DType(32, 18),
    "q4_1": DType(32, 20),
    "q5_0": DType(32, 22),
    "q5_1": DType(32, 24),
    "q8_0": DType(32, 34),
    "q2_k": DType(256, 84),
    "q3_k": DType(256, 110),
    "q4_k": DType(256, 144),
    "q5_k": DType(256, 176),
    "q6_k": DType(256, 210),
    "iq4_nl": DType(32, 18),
    "iq4_xs": DType(256, 136),
    "mxfp4": DType(32, 17),
    "iq1_s": DType(256, 50),
    "iq1_m": DType(256, 56),
    "iq2_xxs": DType(256, 66),
    "iq2_xs": DType(256, 74),
    "iq2_s": DType(256, 82),
    "iq3_xxs": DType(256, 98),
    "iq3_s": DType(256, 110),
    "tq1_0": DType(256, 54),
    "tq2_0": DType(256, 66),
    "nvfp4": DType(64, 36),
    "q1_0": DType(128, 18),
}
DTYPES = {name: DType(1, bits / 8) for name, bits in _PLAIN_BITS.items()} | BLOCK_DTYPES
ITEM_BYTES = {name: dtype.block_bytes / dtype.block_elements for name, dtype in DTYPES.items()}
