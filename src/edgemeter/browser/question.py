"""What the page's form asks, as the options of a prediction and as the command that gives the same answer."""

import re
import shlex
from collections.abc import Sequence

import msgspec

from edgemeter.formats.input_shapes import Shapes, SharedShapes
from edgemeter.predicting.options import PredictOptions, options_from
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.arguments import flag_of, size_options
from edgemeter.records.budget import Budget
from edgemeter.records.errors import UsageError, brief

_BUDGETS = {"ms": "max_ms", "fps": "min_fps", "tokens/s": "min_tokens_per_s"}


class Question(msgspec.Struct, frozen=True):
    """Each field is as it was typed. An empty one asks nothing."""

    on: str = ""
    kind: str = ""  # of device
    budget: str = ""
    unit: str = "ms"
    precision: str = ""
    weights: str = ""
    resize: str = ""
    prompt_tokens: str = ""
    dims: dict[str, str] = {}
    shapes: dict[str, str] = {}

    def arguments(self) -> dict[str, object]:
        """Of `predict`, besides the inputs' sizes."""
        found: dict[str, object] = {"precision": self.precision, "weights": self.weights}
        found["resize"] = self.resize.strip() and _sizes("--resize", self.resize)
        found["prompt_tokens"] = self.prompt_tokens.strip() and _size("--prompt-tokens", self.prompt_tokens)
        found = {name: value for name, value in found.items() if value != ""}
        if self.budget.strip():
            name = _BUDGETS.get(self.unit, "max_ms")
            found[name] = _number(flag_of(name), self.budget)
        return found

    def sizes(self, models: int) -> Shapes:
        shapes = {name: _sizes("--input-shape", x) for name, x in self.shapes.items() if x.strip()}
        dims = {name: _size("--dim", text) for name, text in self.dims.items() if text.strip()}
        return (SharedShapes if models > 1 else Shapes)(shapes, dims)

    def options(self, models: int) -> PredictOptions:
        return options_from(input_shapes=self.sizes(models), **self.arguments())  # type: ignore[arg-type]

    def for_advice(self, found: Prediction) -> "Question":
        """Advice takes a budget in milliseconds. For tokens a second, that is the time of a reply with no prompt."""
        asked = msgspec.structs.replace(self, precision="", weights="", resize="", unit="ms")
        budget = Budget(**found.budget)
        if budget.min_fps:
            return msgspec.structs.replace(asked, budget=f"{budget.tightest_ms:.3f}")
        if budget.min_tokens_per_s:
            reply_ms = 1000 * (found.new_tokens or 1) / budget.min_tokens_per_s
            return msgspec.structs.replace(asked, budget=f"{reply_ms:.1f}", prompt_tokens="0")
        return asked

    def command(self, name: str, models: Sequence[str], more: Sequence[str]) -> str:
        sizes = self.sizes(len(models))
        words = ["edgemeter", name, *models, *more, *size_options(sizes, sizes.dims)]
        for key, value in self.arguments().items():
            text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value).removesuffix(".0")
            words += flag_of(key), text
        return shlex.join(words)


def _number(flag: str, text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*|,[0-9]{1,2})?|\.[0-9]+", text := text.strip()):
        raise UsageError(flag, f"{brief(text, 30)!r} is not a number", "Write one such as 33 or 16.7")
    return float(text.replace(",", "."))


def _sizes(flag: str, text: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[,x\u00d7]\s*|\s+", text.strip().strip("[]()"))
    return tuple(_size(flag, each) for each in parts)


def _size(flag: str, text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text := text.strip()):
        raise UsageError(flag, f"{brief(text, 30)!r} is not a size", "Give a whole number")
    return int(text)
