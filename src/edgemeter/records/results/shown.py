"""What every result can do in a notebook: a short repr, a view in HTML, and flat rows."""

from pkgutil import resolve_name
from typing import Any, TypeVar

import msgspec

from edgemeter.records.documents import to_builtins

T = TypeVar("T")


class Shown(msgspec.Struct, frozen=True):
    """`reports` knows how each kind looks. It is imported only when a result is looked at."""

    def __repr__(self) -> str:
        return str(_notebook("summary", self))

    def _repr_html_(self) -> str:
        return str(_notebook("to_html", self))

    def to_dict(self) -> dict[str, Any]:
        """The JSON object that the command prints with `--json`."""
        return dict(to_builtins(self))

    def to_rows(self) -> list[dict[str, Any]]:
        """Its table, such as a prediction's kernels, as rows of plain values for `pandas.DataFrame`."""
        return list(_notebook("rows_of", self))


class Results(list[T]):
    """A list of results, such as the points of a sweep."""

    def _repr_html_(self) -> str:
        return str(_notebook("to_html", self))

    def to_rows(self) -> list[dict[str, Any]]:
        """A row of plain values for each result, for `pandas.DataFrame`."""
        return list(_notebook("rows_of", self))


def _notebook(function: str, result: object) -> Any:
    return resolve_name(f"edgemeter.reports.notebook:{function}")(result)
