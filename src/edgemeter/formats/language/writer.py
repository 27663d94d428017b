"""A decoder as a GGUF file of noise, which llama.cpp runs as fast as a trained one."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from edgemeter.formats.language.decoder import Decoder
from edgemeter.formats.language.header import ALIGNMENT, header_bytes, stored_bytes
from edgemeter.formats.language.sizes import Sizes

_PERIOD = 16_382  # bytes, within gzip's window, so that a file crosses a link quickly


def write_gguf(sizes: Sizes, decoder: Decoder) -> Iterator[bytes]:
    """In pieces. It has no tokenizer, which llama-bench does not need."""
    own: dict[str, int | float] = {
        "block_count": sizes.layers,
        "context_length": 1 << 17,
        "embedding_length": sizes.hidden,
        "feed_forward_length": sizes.ffn,
        "vocab_size": sizes.vocabulary,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5,
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), sizes.head_size),
    }
    optional = {
        "attention.sliding_window": sizes.window,
        "expert_count": sizes.experts,
        "expert_used_count": sizes.active_experts,
        "expert_feed_forward_length": sizes.experts and sizes.ffn,
        "expert_shared_feed_forward_length": sizes.shared_ffn,
    }
    own |= {key: value for key, value in optional.items() if value}
    metadata = {f"{sizes.architecture}.{key}": value for key, value in own.items()}
    general = {"general.architecture": sizes.architecture, "tokenizer.ggml.model": "none"}
    yield header_bytes({**general, **metadata}, decoder.weights)
    for weights in decoder.weights.values():
        size = stored_bytes(weights)
        yield (_noise(weights.dtype) * (size // _PERIOD + 1))[:size] + bytes(-size % ALIGNMENT)


@cache
def _noise(dtype: str) -> bytes:
    """No value is zero, denormal or large, since each of those can change a timing."""
    draw = np.random.default_rng(0)
    if dtype in ("float32", "bf16"):
        values = draw.uniform(0.01, 0.05, _PERIOD // 2).astype("<f4") * draw.choice(
            np.array([-1, 1], "<f4"), _PERIOD // 2
        )
        return bytes((values if dtype == "float32" else values.view("<u2")[1::2]).tobytes())
    # Any two of these bytes are a small float16, wherever in a block its scales lie.
    choices = [0x78, 0x79] if dtype == "mxfp4" else [8, 9, 10, 11, 136, 137, 138, 139]
    return draw.choice(np.array(choices, np.uint8), _PERIOD).tobytes()
