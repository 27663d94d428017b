"""Reading whatever holds results: logs, measurements, tables, and the saved output of other commands."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from edgemeter.formats.table import has_table_header, read_table
from edgemeter.jobs.importing import STDIN, read_input, results_in
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.documents import finite_decoder
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import StrPath, decode_text, without_comments
from edgemeter.records.results.advice import Advice
from edgemeter.records.results.comparison import Comparison
from edgemeter.records.results.evaluation import Evaluation
from edgemeter.records.results.explanation import Explanation
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup

Record = Measurement | Prediction | Evaluation | Explanation | Comparison | Advice
Given = StrPath | Record | Iterable[Measurement | Prediction]

_TOLD_BY: dict[str, type[Record]] = {
    "findings": Explanation,
    "within_10": Evaluation,
    "ratio_low": Comparison,
    "options": Advice,
    "kernels": Prediction,
}
_RESULT_KEYS = r'"(findings|within_10|ratio_low|fits|kernels)"\s*:'


class Named(list[Measurement | Prediction]):
    """Results that have been read, with the name of their file."""

    def __init__(self, name: str, results: Iterable[Measurement | Prediction]) -> None:
        super().__init__(results)
        self.name = name


def name_of(given: object, default: str) -> str:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    return given.name if isinstance(given, Named) else default


def records_in(given: Given, warnings: list[str]) -> list[Record]:
    """Never empty. Failed runs among good ones go to `warnings`."""
    if not isinstance(given, str | os.PathLike):
        found: list[Record] = [given] if isinstance(given, Record) else list(given)
        if not found:
            raise EdgemeterError("results", "the list is empty", "Give at least one")
        return found
    name, data = read_input(given)
    text = decode_text(name, data)
    bare = without_comments(text)
    stored = re.search(r'"format"\s*:\s*"edgemeter\.', bare)
    if bare.lstrip().startswith("{") and re.search(_RESULT_KEYS, bare) and not stored:
        return _saved(name, bare, warnings)
    if given != STDIN and has_table_header(text):
        folder = Path(given).parent
        return [
            Measurement(model=_beside(folder, row.model), setup=Setup(), latency_ms=row.latency_ms, statistic=None)
            for row in read_table(given)
        ]
    results = results_in(name, data)
    errors = [result for result in results if isinstance(result, EdgemeterError)]
    if len(errors) == len(results):
        raise errors[0]
    warnings += map(str, errors)
    return [result for result in results if isinstance(result, Measurement)]


def _beside(folder: Path, model: str) -> str:
    return str(folder / model) if os.path.isfile(folder / model) else model


def _saved(name: str, text: str, warnings: list[str]) -> list[Record]:
    """What `predict`, `evaluate`, `explain`, `compare` or `advise` printed with --json."""

    found: list[Record] = []
    decoder = finite_decoder()
    at = 0
    try:
        while match := re.compile(r"\S").search(text, at):
            document: dict[str, Any]
            document, at = decoder.raw_decode(text, match.start())
            if "error" in document:
                warnings.append(str(document["error"]))
            else:
                found.append(msgspec.convert(document, next(kind for key, kind in _TOLD_BY.items() if key in document)))
    except (ValueError, TypeError, StopIteration, RecursionError) as error:
        raise EdgemeterError(
            name, f"the saved result is damaged ({brief(error, 100)})", "Save it again, with --json"
        ) from error
    if not found or any(isinstance(each, Prediction) and not _is_plausible(each) for each in found):
        raise EdgemeterError(name, "it holds no usable result", "Save it again, with --json")
    return found


def _is_plausible(found: Prediction) -> bool:
    return found.latency_ms > 0 and 0 < found.low_ms <= found.high_ms < 1e12
