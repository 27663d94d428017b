"""Results as one HTML file that needs nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from edgemeter.diagnosis import single
from edgemeter.diagnosis.layers import Result, by_type, layers_of
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.durations import ms
from edgemeter.records.errors import printable
from edgemeter.records.evaluation import Evaluation
from edgemeter.records.explanation import Explanation, Finding, ranked
from edgemeter.records.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.records.version import VERSION
from edgemeter.reports import charts, findings
from edgemeter.reports.sheets import Cell, Sheet, sheet_of
from edgemeter.reports.terminal import speeds


@dataclass(slots=True, kw_only=True)
class Article:
    kind: str
    title: str
    figure: str
    caption: str
    facts: Sequence[tuple[str, str]]
    sheet: Sheet
    findings: Sequence[Finding] = ()
    warnings: Sequence[str] = ()
    charts: dict[str, str | None] = field(default_factory=dict)
    setups: dict[str, Setup] = field(default_factory=dict)


def article(record: Result | Evaluation | Explanation, sides: Sequence[Result] = ()) -> Article:
    """`sides` are the two results that an Explanation compares, where they are at hand."""
    if isinstance(record, Evaluation):
        return _evaluation(record)
    return _comparison(record, sides) if isinstance(record, Explanation) else _result(record)


def _result(found: Result) -> Article:
    if isinstance(found, Prediction):
        caption = f"90% interval {ms(found.low_ms)} to {ms(found.high_ms)}"
        figure, facts = (
            ("at least " if found.lower_bound else "") + ms(found.latency_ms),
            [("predictor", found.predictor)],
        )
    else:
        figure, caption = ms(found.latency_ms), found.statistic or ""
        times = {"mean": found.mean_ms, "min": found.min_ms, "max": found.max_ms, "deviation": found.std_ms}
        times |= {
            "p99": (found.percentiles_ms or {}).get("p99"),
            "first run": found.first_run_ms,
            "load": found.load_ms,
        }
        facts = [("runs", f"{found.runs:,}")] if found.runs else []
        facts += [(name, ms(time)) for name, time in times.items() if time is not None]
        facts += [("memory", f"{found.peak_memory_mb:.1f} MB")] if found.peak_memory_mb else []
    return Article(
        kind=type(found).__name__,
        title=found.model,
        figure=figure,
        caption=caption,
        facts=[*speeds(found), *facts],
        findings=ranked(single.findings_in(found)),
        warnings=found.warnings,
        charts={
            "Runs over time": charts.runs({"runs": found}) if isinstance(found, Measurement) else None,
            "Speed against context": charts.speed(found.decode_by_context) if isinstance(found, Prediction) else None,
            "Time by op type": charts.op_types({"": by_type(layers_of(found))}),
        },
        sheet=sheet_of(found),
        setups={"": found.setup},
    )


def _evaluation(found: Evaluation) -> Article:
    facts = [
        ("within 5%", f"{found.within_5:.0%}"),
        ("median error", f"{found.median_error:.1%}"),
        ("inside their interval", f"{found.covered:.0%}"),
        *([("rank correlation", f"{found.spearman:.3f}")] if found.spearman is not None else []),
        *([("drift, removed", f"{found.drift - 1:+.1%}")] if found.drift else []),
    ]
    points = [(each.measured_ms / (each.drift or 1), each.latency_ms) for each in found.models]
    return Article(
        kind="Evaluation",
        title=found.predictor or "A predictor",
        figure=f"{found.within_10:.0%}",
        caption=f"of {found.count:,} models are predicted within 10%",
        facts=facts,
        warnings=(*found.warnings, *(failure.error for failure in found.failures)),
        charts={"Predicted against measured": charts.scatter(points, "measured", "predicted")},
        sheet=sheet_of(found),
        setups={"": found.setup} if found.setup else {},
    )


def _comparison(found: Explanation, sides: Sequence[Result]) -> Article:
    ends = {label: side for label, side in (("A", found.a), ("B", found.b)) if side}
    measured = {label: side for label, side in zip("AB", sides, strict=False) if isinstance(side, Measurement)}
    types = {"A": {p.name: p.a_ms or 0.0 for p in found.op_types}, "B": {p.name: p.b_ms or 0.0 for p in found.op_types}}
    points = [(pair.a_ms or 0.0, pair.b_ms or 0.0) for pair in found.models or found.layers]
    facts = [
        (label, Path(side.source).name)
        if side.kind == "table"
        else (f"{label}: {Path(side.source).name}", ms(side.latency_ms))
        for label, side in ends.items()
    ]
    return Article(
        kind="Comparison" if found.b else "Explanation",
        title=found.a.model or " against ".join(Path(side.source).name for side in ends.values()),
        figure=f"{found.ratio:.3f}\u00d7" if found.ratio else ms(found.a.latency_ms),
        caption=findings.headline(found) if found.ratio else found.a.statistic or "",
        facts=facts + ([("noise", f"±{found.noise:.0%}")] if found.noise else []),
        findings=found.findings,
        warnings=found.warnings,
        charts={
            "Runs over time": charts.runs(measured),
            "Time by op type": charts.op_types(types),
            f"B against A, by {'model' if found.models else 'layer'}": charts.scatter(points, "A", "B", found.ratio),
        },
        sheet=sheet_of(found),
        setups={label: side.setup for label, side in ends.items()},
    )


def _setup_rows(setups: dict[str, Setup]) -> list[tuple[str, list[str], bool]]:
    """Each field that a side knows: its name, its values, and whether they differ."""
    rows = []
    for name in Setup.__struct_fields__:
        values = [msgspec.to_builtins(getattr(setup, name)) for setup in setups.values()]
        texts = [_text(name, value) for value in values]
        if any(value is not None for value in values):
            rows.append((name.removesuffix("_bytes").replace("_", " "), texts, len(set(texts)) > 1))
    return rows


def _text(name: str, value: object) -> str:
    if isinstance(value, dict):
        return f"cores {_text('', value['cpus'])} up to {value['max_khz']} kHz"
    if isinstance(value, list | tuple):
        return ", ".join(_text(name, each) for each in value)
    if isinstance(value, int) and name.endswith("_bytes"):
        return f"{value / 1e9:.1f} GB"
    return "unknown" if value is None else {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)


def _cell(value: Cell, column: str) -> str:
    if not (isinstance(value, float) or (isinstance(value, int) and column.endswith("_ms"))):
        return "" if value is None else str(value)
    return format(value, {"share": ".1%", "error": "+.1%", "ratio": ".2f", "gap_ms": "+.3f"}.get(column, ".3f"))


def to_html(articles: Sequence[Article]) -> bytes:
    import base64
    import hashlib

    import jinja2

    folder = Path(__file__).with_name("templates")
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # our own markup has another type
    )
    script = (folder / "page.js").read_text("utf-8")
    text = pages.get_template("page.html").render(
        articles=articles,
        version=VERSION,
        style=(folder / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        cell=_cell,
        size=findings.size,
        setup_rows=_setup_rows,
    )
    return text.encode(errors="backslashreplace")
