"""Results in a notebook: a line for `repr`, a piece of HTML, and flat rows."""

import html
from typing import Any

import msgspec

from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.reports import findings, preparations, terminal
from edgemeter.reports.page import sweep_chart, templates
from edgemeter.reports.sheets import flat, sheet_of
from edgemeter.reports.views import TOP, has_view, view_of


def _lines(result: Any) -> list[str]:
    kinds: dict[str, Any] = {
        "Evaluation": terminal.evaluation,
        "Explanation": lambda found: findings.explanation(found, TOP),
        "Inspection": terminal.inspection,
        "Preparation": preparations.preparation,
    }
    return list(kinds[type(result).__name__](result))


def summary(result: Any) -> str:
    if has_view(result):
        line = terminal.result(result, 0)[0]
    else:
        line = (
            f"{result.count} models: {terminal.scores(result)}" if hasattr(result, "within_10") else _lines(result)[0]
        )
    return f"<{type(result).__name__} {brief(line, 200)}>"


def to_html(result: Any) -> str:
    if not has_view(result):
        return "<pre>" + html.escape("\n".join(_lines(result))) + "</pre>"
    is_list = isinstance(result, list)
    warnings = [str(each) for each in result if isinstance(each, EdgemeterError)] if is_list else result.warnings
    chart = sweep_chart(result) if is_list else None
    return str(templates().get_template("notebook.html").render(view=view_of(result), warnings=warnings, chart=chart))


def rows_of(result: Any) -> list[dict[str, Any]]:
    if isinstance(result, list):
        return [{"model": x.subject, "error": str(x)} if isinstance(x, EdgemeterError) else flat(x) for x in result]
    if (
        parts := getattr(result, "options", None)
        or getattr(result, "changes", None)
        or getattr(result, "kernels", None)
    ):
        return [{key: x for key, x in msgspec.structs.asdict(part).items() if key != "fused"} for part in parts]
    if type(result).__name__ in ("Inspection", "Preparation"):
        return [flat(result)]
    sheet = sheet_of(result)
    return [dict(zip(sheet.columns, row, strict=True)) for row in sheet.rows]
