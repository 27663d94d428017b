"""A View as Markdown, for a comment on a pull request.

Names stand in code spans, where neither markup, mentions nor links have any effect.
"""

import re
from collections.abc import Sequence

from edgemeter.records.errors import printable
from edgemeter.reports.views import View

_PLAIN = re.compile(r"[-+]?[0-9][0-9.,x]*( ms| more| kernels)?|added|removed|changed|")


def _text(text: str) -> str:
    """A bar would end a table's cell even in a code span, so it is shown as a character that looks like it."""
    if _PLAIN.fullmatch(text):
        return text
    text = printable(text).replace("|", "\u2223")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text or text.endswith("\\") else f"`{text}`"


def to_markdown(view: View, warnings: Sequence[str]) -> list[str]:
    """The view's headline must hold no name from a file."""
    lines = [f"### {view.title}: {view.figure}", "", view.caption, ""]
    lines += [f"- {name}: {_text(value)}" for name, value in view.facts]
    for table in view.tables:
        rule = ["---:" if side == ">" else "---" for side in table.align]
        rows = [table.columns, rule, *([_text(cell) for cell in row] for row in table.rows)]
        lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
    return lines + [line for warning in warnings for line in ("", f"Warning: {_text(warning)}")]
