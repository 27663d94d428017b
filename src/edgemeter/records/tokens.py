"""How much a language model reads and writes."""

from typing import NamedTuple

from edgemeter.records.errors import UsageError

MAX_TOKENS = 1 << 24
_PROMPT, _NEW = 512, 128  # as llama-bench has them


class Tokens(NamedTuple):
    prompt: int = _PROMPT
    new: int = _NEW
    context: int = 0  # that the cache has room for. 0: just enough
    cached: int = 0  # that are in the cache before the prompt

    @property
    def room(self) -> int:
        return max(self.context, self.cached + self.prompt + self.new)

    @staticmethod
    def of(prompt: int | None, new: int | None, context: int | None, min_per_s: float | None = None) -> "Tokens | None":
        """None unless one of the options is given. What is left out shrinks to fit a small context."""
        for flag, count in (("--prompt-tokens", prompt), ("--new-tokens", new), ("--context", context)):
            if count is not None and not (flag == "--context") <= count <= MAX_TOKENS:
                raise UsageError(flag, f"{count} is out of range", f"Give a count of up to {MAX_TOKENS:,}")
        if min_per_s is not None and not 0 < min_per_s < 1e9:
            raise UsageError("--min-tokens-per-s", f"{min_per_s} is not a speed", "Give a positive number")
        if prompt is None and new is None and context is None and min_per_s is None:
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
        return Tokens(prompt, new, int(context or 0))

    def speeds(self, prefill_ms: float | None, decode_ms: float | None) -> dict[str, float | None]:
        """The fields of a Measurement or a Prediction that follow from the times of its two phases."""
        return {
            "first_token_ms": prefill_ms or None,
            "prefill_tokens_per_s": 1000 * self.prompt / prefill_ms if prefill_ms else None,
            "decode_tokens_per_s": 1000 * self.new / decode_ms if decode_ms else None,
        }
