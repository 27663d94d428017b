"""Whatever makes a figure doubtful, as records that the judge can weigh."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

Code = Literal[
    # With a bound.
    "untimed_precision",
    "untimed_op",
    "untimed_form",
    "untimed_size",
    "unlike_training",
    "unstated_conditions",
    "npu_fallback",
    "converted",
    # With none.
    "unsupported_op",
    "data_dependent_size",
    "unchecked_shapes",
    "wrong_format",
    "not_for_language",
    "past_context",
    "near_ram",
    "near_flash",
    # A certain failure.
    "over_ram",
    "over_flash",
]
Kind = Literal["bounded", "unbounded", "certain"]

_NOTABLE_SHARE, _NOTABLE_RISE = 0.02, 0.1  # of the latency: the time in doubt, and what it could add


class Doubt(msgspec.Struct, frozen=True):
    """The three times are of the kernels in doubt. They are None where the doubt is of the whole estimate."""

    code: Code
    message: str
    kind: Kind
    subject: str = ""  # what is in doubt. Two results with the same code and subject are wrong in the same way
    ms: float | None = None
    least_ms: float | None = None
    most_ms: float | None = None
    phase: str | None = None  # the step that it is of, where there are several

    @property
    def identity(self) -> tuple[Code, str, str | None]:
        return self.code, self.subject, self.phase

    @property
    def rise_ms(self) -> float:
        """By how much it raises the interval's upper end."""
        return (self.most_ms or 0) - (self.ms or 0)

    @property
    def fall_ms(self) -> float:
        return (self.ms or 0) - (self.least_ms or 0)


def worth_a_warning(doubts: Iterable[Doubt], latency_ms: float) -> list[Doubt]:
    return gravest_of_each_code(
        doubt
        for doubt in doubts
        if doubt.ms is None or doubt.ms >= _NOTABLE_SHARE * latency_ms or doubt.rise_ms >= _NOTABLE_RISE * latency_ms
    )


def gravest_of_each_code(doubts: Iterable[Doubt]) -> list[Doubt]:
    """The gravest first, and then those that hold the most time."""
    first: dict[Code, Doubt] = {}
    for doubt in sorted(doubts, key=lambda each: (each.kind != "certain", each.kind == "bounded", -(each.ms or 0))):
        first.setdefault(doubt.code, doubt)
    return list(first.values())


def of_kind(kind: Kind, doubts: Sequence[Doubt]) -> list[Doubt]:
    return [doubt for doubt in doubts if doubt.kind == kind]
