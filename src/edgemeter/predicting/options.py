"""The options of a prediction, as every function and the command take them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict, Unpack

from edgemeter.formats.input_shapes import InputShapes, with_arrays, with_dims
from edgemeter.formats.language.recipes import recipe_named
from edgemeter.lowering.quantizers import PRECISIONS
from edgemeter.records.budget import NO_BUDGET, Budget
from edgemeter.records.errors import UsageError
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.inputs import Inputs, read_inputs
from edgemeter.runtimes.speech import NO_AUDIO, Audio

_LONGEST = 1 << 20


class PredictArguments(TypedDict, total=False):
    """Each is None by default. `Predictor.predict` explains them."""

    input_shapes: InputShapes | None
    signature: str | None
    op_costs: Mapping[str, float] | None
    max_ms: float | None
    max_mb: float | None
    max_mj: float | None
    min_fps: float | None
    precision: str | None
    prompt_tokens: int | None
    new_tokens: int | None
    context: int | None
    weights: str | None
    min_tokens_per_s: float | None
    cache_type: str | None
    flash_attention: bool | None
    images: int | None
    inputs: Inputs | None
    audio_seconds: float | None
    sample_rate: int | None
    resize: int | Sequence[int] | None


class PredictOptions(NamedTuple):
    """Checked arguments. The keys of `costs` are in lower case."""

    shapes: InputShapes = {}
    signature: str | None = None
    costs: dict[str, float] = {}
    precision: str | None = None
    tokens: Tokens | None = None  # None: only a model that can be nothing else is taken for a language model
    weights: str | None = None
    budget: Budget = NO_BUDGET
    audio: Audio = NO_AUDIO
    resize: tuple[int, ...] = ()  # the sides of the input image, or the sequence's length

    def once_loaded(self) -> "PredictOptions":
        """Without those that loading a model has applied."""
        return self._replace(shapes={}, signature=None, weights=None, resize=())


DEFAULTS = PredictOptions()


def options_from(dims: Mapping[str, int] | None = None, **given: Unpack[PredictArguments]) -> PredictOptions:
    if not (dims or given):
        return DEFAULTS
    budget = Budget(
        max_ms=given.get("max_ms"),
        max_mb=given.get("max_mb"),
        max_mj=given.get("max_mj"),
        min_fps=given.get("min_fps"),
        min_tokens_per_s=given.get("min_tokens_per_s"),
    ).checked()
    precision = given.get("precision")
    if precision is not None and precision not in PRECISIONS:
        raise UsageError("--precision", f"{precision!r} is not a precision", f"Use one of {', '.join(PRECISIONS)}")
    weights = given.get("weights")
    return PredictOptions(
        shapes=with_arrays(with_dims(given.get("input_shapes"), dims), read_inputs(given.get("inputs"))) or {},
        signature=given.get("signature"),
        costs=_costs(given.get("op_costs") or {}),
        precision=precision,
        tokens=Tokens.of(given),
        weights=weights and recipe_named(weights),
        budget=budget,
        audio=Audio(given.get("audio_seconds"), given.get("sample_rate")).checked(),
        resize=_lengths(given.get("resize")),
    )


def _lengths(given: int | Sequence[int] | None) -> tuple[int, ...]:
    lengths = () if given is None else tuple(map(int, given if isinstance(given, Sequence) else [given]))
    if not all(0 < each <= _LONGEST for each in lengths):
        raise UsageError("--resize", f"{given} is not a size", f"Give whole numbers from 1 to {_LONGEST:,}")
    return lengths


def _costs(given: Mapping[str, float]) -> dict[str, float]:
    try:
        costs = {name.lower(): float(ms) for name, ms in given.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError("op_costs", "it is not names with numbers", 'Write it as {"MyOp": 0.4}') from error
    if not all(0 <= ms < math.inf for ms in costs.values()):
        raise UsageError("--op-cost", "a cost is negative or not finite", "Give milliseconds")
    return costs
