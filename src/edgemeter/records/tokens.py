"""How much a language model reads and writes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from edgemeter.records.errors import UsageError
from edgemeter.records.setup import Setup

MAX_TOKENS = 1 << 24
_FLOAT_CACHES = ("f16", "bf16")
CACHE_TYPES = (*_FLOAT_CACHES, "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_COUNTS = "prompt_tokens", "new_tokens", "context", "min_tokens_per_s", "images"
_MOST_IMAGES = 256
_PROMPT, _NEW = 512, 128  # as llama-bench has them


class Cache(NamedTuple):
    """How a decoder keeps its keys and values, and attends to them. What is None is as the predictor was timed."""

    dtype: str | None = None  # or the keys' and the values', as in `q8_0/f16`
    flash_attention: bool | None = None

    @property
    def dtypes(self) -> tuple[str, str]:
        keys, _, values = (self.dtype or "f16").partition("/")
        return keys, values or keys

    @property
    def is_flash(self) -> bool:
        """llama.cpp reads quantized values in no other way."""
        return bool(self.flash_attention) or self.dtypes[1] not in _FLOAT_CACHES

    @staticmethod
    def of(dtype: str | None, flash_attention: bool | None) -> "Cache":
        found = Cache(dtype and dtype.lower(), flash_attention)
        if dtype == "" or not set(found.dtypes) <= set(CACHE_TYPES):
            raise UsageError("--cache-type", f"{dtype!r} is not a cache's type", f"Use one of {', '.join(CACHE_TYPES)}")
        if found.is_flash and flash_attention is False:
            fix = f"Leave out --no-flash-attention, or quantize only the keys, as in {found.dtypes[0]}/f16"
            raise UsageError("--cache-type", "quantized values need flash attention", fix)
        return found

    def arguments(self) -> list[str]:
        """Of llama-bench. Flash attention is always stated, since its default differs from build to build."""
        keys, values = self.dtypes
        return ["-fa", str(int(self.is_flash)), *(["-ctk", keys, "-ctv", values] if self.dtype else [])]

    def stated_in(self, setup: Setup) -> Setup:
        dtype = self.dtype and "/".join(dict.fromkeys(self.dtypes))
        return setup.updated(Setup(cache_type=dtype, flash_attention=self.is_flash or self.flash_attention))


class Tokens(NamedTuple):
    prompt: int = _PROMPT
    new: int = _NEW
    context: int = 0  # that the cache has room for. 0: just enough
    cached: int = 0  # that are in the cache before the prompt
    cache: Cache = Cache()
    images: int | None = None  # None: one, if the model takes any
    image_tokens: int = 0  # that they add to the prompt
    windows: int = 1  # of speech, each of which is encoded once and gets its share of the new tokens

    @property
    def read(self) -> int:
        return self.prompt + self.image_tokens

    @property
    def room(self) -> int:
        return max(self.context, self.cached + self.read + -(-self.new // self.windows))

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Tokens | None":
        """From a function's arguments. None unless one is for tokens. What is left out shrinks to fit the context."""
        prompt, new, context, min_per_s, images = map(given.get, _COUNTS)
        cache = Cache.of(given.get("cache_type"), given.get("flash_attention"))
        if images is not None and not 0 <= images <= _MOST_IMAGES:
            raise UsageError("--images", f"{images} is out of range", f"Give 0 to {_MOST_IMAGES}")
        for flag, count in (("--prompt-tokens", prompt), ("--new-tokens", new), ("--context", context)):
            if count is not None and not (flag == "--context") <= count <= MAX_TOKENS:
                raise UsageError(flag, f"{count} is out of range", f"Give a count of up to {MAX_TOKENS:,}")
        if min_per_s is not None and not 0 < min_per_s < 1e9:
            raise UsageError("--min-tokens-per-s", f"{min_per_s} is not a speed", "Give a positive number")
        if all(given.get(name) is None for name in _COUNTS) and cache == Cache():
            return None
        room = context or MAX_TOKENS
        new = min(_NEW, max(room // 2 if prompt is None else room - prompt, 1)) if new is None else int(new)
        prompt = min(_PROMPT, max(room - new, 0)) if prompt is None else int(prompt)
        if not prompt + new:
            raise UsageError("--new-tokens", "with no prompt and no new tokens there is nothing to do", "Give some")
        if min_per_s is not None and not new:
            raise UsageError(
                "--min-tokens-per-s", "it is a limit for new tokens, and there are none", "Raise --new-tokens"
            )
        if context and prompt + new > context:
            raise UsageError("--context", f"{context} is too few for {prompt + new} tokens", "Raise it, or give fewer")
        return Tokens(prompt, new, int(context or 0), cache=cache, images=images)

    def speeds(self, prefill_ms: float | None, decode_ms: float | None, decoded: int) -> dict[str, float | None]:
        """The fields of a Measurement or a Prediction that follow from the times of its two phases."""
        return {
            "first_token_ms": prefill_ms / self.windows if prefill_ms else None,
            "prefill_tokens_per_s": 1000 * self.read / prefill_ms if prefill_ms and self.read else None,
            "decode_tokens_per_s": 1000 * decoded / decode_ms if decode_ms else None,
        }
