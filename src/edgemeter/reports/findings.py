"""An Explanation as text."""

import textwrap
from collections.abc import Sequence

from edgemeter.records.durations import ms
from edgemeter.records.errors import printable
from edgemeter.records.results.explanation import Explanation, Finding, Pair, Side
from edgemeter.reports.terminal import bar, short, table

_WIDTH = 110
_FIELDS = {
    "abi": "32 or 64 bits",
    "cpus": "the cores used",
    "governor": "how the CPU's speed is set",
    "frequency_khz": "the CPU's speed",
    "runtime_version": "the runtime's version",
}


def headline(found: Explanation) -> str:
    if found.ratio is None:
        return f"{found.a.model}: {ms(found.a.latency_ms)}" if found.a.model else found.a.source
    over = f", at the median of {len(found.models)} models" if found.models else ""
    return f"B takes {found.ratio:.3f} times as long as A{over}"


def size(finding: Finding) -> str:
    parts = (finding.ms and ms(abs(finding.ms)), finding.share is not None and f"{finding.share:.0%}")
    return ", ".join(part for part in parts if part)


def explanation(found: Explanation, top: int) -> list[str]:
    sides = [(label, side) for label, side in (("A", found.a), ("B", found.b)) if side]
    lines = [printable(headline(found)), *table([_side(label, side) for label, side in sides], "<<><")]
    lines += (
        f"  unknown for {label}: {', '.join(_FIELDS.get(name, name) for name in names)}"
        for label, side in sides
        if side.kind != "prediction" and (names := found.unknown.get(label.lower()))
    )
    for number, finding in enumerate(found.findings, 1):
        title = f"{number}. {finding.cause} ({finding.certainty})  {size(finding)}  {bar(finding.share or 0)}"
        evidence = textwrap.wrap(printable(finding.evidence), _WIDTH, break_long_words=False, break_on_hyphens=False)
        lines += ["", title.rstrip(), *(f"   {line}" for line in evidence), printable(f"   next: {finding.advice}")]
    if not found.findings:
        lines += ["", "Nothing stands out: no warm-up in the mean, no unsteady runs, no fallback and no hot spot."]
    for heading, pairs in (("model", found.models), ("op type", found.op_types), ("layer", found.layers)):
        lines += _pairs(heading, pairs[:top])
    return lines


def _side(label: str, side: Side) -> tuple[str, ...]:
    return label, short(side.source), "" if side.kind == "table" else ms(side.latency_ms), str(side.setup)


def _pairs(heading: str, pairs: Sequence[Pair]) -> list[str]:
    def cells(pair: Pair) -> tuple[str, ...]:
        times = ("-" if time is None else f"{time:.3f}" for time in (pair.a_ms, pair.b_ms))
        ratio = f"{pair.b_ms / pair.a_ms:.2f}" if pair.a_ms and pair.b_ms is not None else "-"
        return short(pair.name), *times, f"{pair.gap_ms:+.3f}", ratio

    return ["", *table([(heading, "A ms", "B ms", "gap ms", "B/A"), *map(cells, pairs)], "<>>>>")] if pairs else []
