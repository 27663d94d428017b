"""Results as one HTML file that needs nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from edgemeter.diagnosis import single
from edgemeter.diagnosis.layers import Result, by_type, layers_of
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.durations import ms
from edgemeter.records.errors import printable
from edgemeter.records.quantities import MB
from edgemeter.records.results.evaluation import Evaluation
from edgemeter.records.results.explanation import Explanation, Finding, ranked
from edgemeter.records.results.measurement import Measurement, in_words
from edgemeter.records.results.preparation import TradeOff
from edgemeter.records.setup import Setup
from edgemeter.records.version import VERSION
from edgemeter.reports import charts, findings, preparations
from edgemeter.reports.decision import MAX_LINES, Decision, decision_of, rounded
from edgemeter.reports.sheets import Cell, Sheet, sheet_of
from edgemeter.reports.views import TOP, View, series_of, view_of

_FOLDER = Path(__file__).with_name("templates")
_MAX_ROWS = 200


@dataclass(slots=True, kw_only=True)
class Article:
    view: View
    decision: Decision | None = None  # shown in place of the view
    sheet: Sheet | None = None
    findings: Sequence[Finding] = ()
    warnings: Sequence[str] = ()
    charts: dict[str, str | None] = field(default_factory=dict)
    setups: dict[str, Setup] = field(default_factory=dict)


def article(record: Any, sides: Sequence[Result] = ()) -> Article:
    """`sides` are the two results that an Explanation compares, where they are at hand."""
    if isinstance(record, Evaluation):
        return _evaluation(record)
    if isinstance(record, Explanation):
        return _explanation(record, sides)
    if isinstance(record, Measurement | Prediction):
        return _result(record)
    if isinstance(record, list):
        return Article(view=view_of(record), charts={"Latency at each point": sweep_chart(record)})
    return Article(view=view_of(record, _MAX_ROWS), warnings=record.warnings, setups={"": record.setup})


def articles(records: Sequence[Any], sides: Sequence[Result], trust: Mapping[str, str]) -> list[Article]:
    """Results open with a summary if there are several, or a budget or a device. Two that are compared need a budget.

    `trust` has a line on each predictor.
    """
    alone = [record for record in records if isinstance(record, Measurement | Prediction)]
    results = [*alone, *(each for record in records if isinstance(record, list) for each in record)]
    results = [each for each in results or [side for side in sides if side.verdict] if each.latency_ms]
    is_asked = any(each.verdict or getattr(each, "device", None) for each in results)
    own = [article(record, sides) for record in records]
    if not results or len(results) > MAX_LINES or not (is_asked or len(alone) > 1):
        return own
    decision = decision_of(results, trust)
    return [Article(view=decision.view(), decision=decision), *own]


def sweep_chart(results: Sequence[Any]) -> str | None:
    """Along the first dimension that changes, or else the threads, with a curve for each value of the rest."""
    points = [result for result in results if isinstance(result, Measurement | Prediction) and result.latency_ms]
    settings = [
        point.dims | {"threads": point.setup.threads, "": point.model, "on": getattr(point, "predictor", None)}
        for point in points
    ]
    varied = [name for name in next(iter(settings), ()) if len({each.get(name) for each in settings}) > 1]
    if not varied or not all(isinstance(each.get(varied[0]), int) for each in settings):
        return None
    curves: dict[str, list[tuple[Any, Any]]] = {}
    for own, each in zip(settings, points, strict=True):
        label = ", ".join(f"{name} {own.get(name)}".strip() for name in varied[1:])
        curves.setdefault(label, []).append((own[varied[0]], each.latency_ms))
    return charts.curves(curves, varied[0])


def trade_off_article(model: str, points: Sequence[TradeOff], setup: Setup | None) -> Article:
    """The first point is the float model."""
    chosen = next((each for each in points if each.chosen), None)
    figure, caption = (chosen.change, "was written") if chosen else ("No form", "both agrees well enough and pays")
    tables = [preparations.trade_off_table(points), preparations.command_table(points)]
    drawn = {
        "Agreement against latency": charts.trade_off(points, lambda each: each.latency_ms, "ms"),
        "Agreement against size": charts.trade_off(points, lambda each: each.bytes / MB, "MB"),
    }
    view = View("Quantizing", model, figure, caption, (), tables)
    return Article(view=view, charts=drawn, setups={"": setup} if setup else {})


def _sustained(found: Measurement) -> dict[str, str | None]:
    seconds = [moment.seconds for moment in found.timeline]
    return {f"Sustained {name}": charts.over_time(seconds, values, unit) for name, unit, values in series_of(found)}


def _result(found: Result) -> Article:
    view = view_of(found, 2 * TOP)
    return Article(
        view=view._replace(
            tables=[each for each in view.tables if each.title != "Slowest kernels"]
        ),  # the sheet has every kernel
        findings=ranked(single.findings_in(found)),
        warnings=found.warnings,
        charts={
            **(_sustained(found) if isinstance(found, Measurement) else {}),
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
    caption = f"of {found.count:,} models are predicted within 10%"
    points = [(model.measured_ms / (model.drift or 1), model.latency_ms) for model in found.models]
    return Article(
        view=View("Evaluation", found.predictor or "A predictor", f"{found.within_10:.0%}", caption, facts),
        warnings=(*found.warnings, *(failure.error for failure in found.failures)),
        charts={"Predicted against measured": charts.scatter(points, "measured", "predicted")},
        sheet=sheet_of(found),
        setups={"": found.setup} if found.setup else {},
    )


def _explanation(found: Explanation, sides: Sequence[Result]) -> Article:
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
    view = View(
        kind="Comparison" if found.b else "Explanation",
        title=found.a.model or " against ".join(Path(side.source).name for side in ends.values()),
        figure=f"{found.ratio:.3f}\u00d7" if found.ratio else ms(found.a.latency_ms),
        caption=findings.headline(found) if found.ratio else in_words(found.a.statistic),
        facts=facts + ([("noise", f"±{found.noise:.0%}")] if found.noise else []),
    )
    return Article(
        view=view,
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
        return f"{value / MB / 1024:.1f} GB"
    return "unknown" if value is None else {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)


def _cell(value: Cell, column: str) -> str:
    if not (isinstance(value, float) or (isinstance(value, int) and column.endswith("_ms"))):
        return "" if value is None else str(value)
    return format(value, {"share": ".1%", "error": "+.1%", "ratio": ".2f", "gap_ms": "+.3f"}.get(column, ".3f"))


def templates() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # our own markup has another type
    )
    environment.globals["rounded"] = rounded
    return environment


def to_html(shown: Sequence[Article]) -> bytes:
    import base64
    import hashlib

    script = (_FOLDER / "page.js").read_text("utf-8")
    text = (
        templates()
        .get_template("page.html")
        .render(
            articles=shown,
            version=VERSION,
            style="".join((_FOLDER / name).read_text("utf-8") for name in ("page.css", "decision.css")),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            cell=_cell,
            size=findings.size,
            setup_rows=_setup_rows,
        )
    )
    return str(text).encode(errors="backslashreplace")
