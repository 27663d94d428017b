"""Writing results as a page, a spreadsheet or a VLab report."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgemeter.jobs.explaining import explain
from edgemeter.jobs.results import Named, Record, name_of, records_in
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError, UsageError, notify
from edgemeter.records.files import StrPath, check_output, write_atomic, write_error
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.results.shown import Results
from edgemeter.reports.sheets import Sheet, sheet_of, to_csv

FORMATS = ("html", "csv", "vlab")
MAX_ARTICLES = 50


def report(results: StrPath | Record | Iterable[StrPath | Record], output: StrPath, format: str) -> list[Path]:
    if format not in FORMATS:
        raise UsageError("--format", f"no format is called {format!r}", f"Use {', '.join(FORMATS)}")
    sources: list[Any] = [results] if isinstance(results, str | os.PathLike | Record | Results) else list(results)
    if not sources:
        raise UsageError("report", "no result was given", "Name a file")
    inputs = [source for source in sources if isinstance(source, str | os.PathLike)]
    skipped: list[str] = []
    groups = [records_in(source, skipped) for source in sources]
    records = [record for group in groups for record in group]
    subject = name_of(sources[0], "results")
    for message in skipped:
        notify(f"left out: {message}")
    if format == "vlab":
        return _vlab(subject, records, Path(output), inputs)
    check_output(output, [*inputs, *(each.model for each in records if isinstance(each, Measurement | Prediction))])
    sides = [[each for each in group if isinstance(each, Measurement | Prediction)] for group in groups]
    if len(sides) == 2 and all(sides):
        a, b = (Named(name_of(sources[i], "AB"[i]), sides[i]) for i in (0, 1))
        records = [explain(a, b)[0]]
    is_long = len(records) > (1 if format == "csv" else MAX_ARTICLES) and sum(map(len, sides)) == len(records)
    is_table = is_long and (format != "csv" or not any(sheet_of(record).rows for record in records))
    shown: list[Any] = [Results(records)] if is_table or _is_sweep(records) else records
    if format == "csv":
        write_atomic(output, to_csv(_sheet(subject, shown)))
    elif len(shown) > MAX_ARTICLES:
        raise EdgemeterError(
            subject, f"a page holds {MAX_ARTICLES} results, and there are {len(records)}", "Use --format csv"
        )
    else:
        from edgemeter.reports.page import articles, to_html

        compared = [side[0] for side in sides] if list(map(len, sides)) == [1, 1] else []
        write_atomic(output, to_html(articles(shown, compared, _trust([each for side in sides for each in side]))))
    return [Path(output)]


def _trust(results: Sequence[Measurement | Prediction]) -> dict[str, str]:
    """Of the predictors that are stored here under the same name, for the same device and runtime."""
    from edgemeter.predicting.predictor import Predictor, stored_of
    from edgemeter.predictor.catalogue import split_clock, stored_paths
    from edgemeter.reports.decision import trust_in

    paths = {path.stem: path for path in stored_paths()}
    found = {}
    for name, setup in {each.predictor: each.setup for each in results if isinstance(each, Prediction)}.items():
        with suppress(EdgemeterError, KeyError):
            stored = stored_of(Predictor.load(paths[split_clock(name)[0]]))
            if (stored.setup.device, stored.setup.runtime_version) == (setup.device, setup.runtime_version):
                found[name] = trust_in(stored)
    return found


def _is_sweep(records: Sequence[Record]) -> bool:
    """Whether they are of one model or a few, each at several sizes or thread counts."""
    own = [each for each in records if isinstance(each, Prediction) or (isinstance(each, Measurement) and each.sha256)]
    models = [(each.model, getattr(each, "predictor", None)) for each in own]
    points = {(model, each.setup.threads, *each.dims.items()) for model, each in zip(models, own, strict=True)}
    return len(points) == len(records) > len(set(models))


def _sheet(subject: str, records: Sequence[Record]) -> Sheet:
    """The layers of several results go in one table, after their model's name and their predictor's."""
    sheets = [sheet_of(record) for record in records]
    if len(records) > 1:
        if not all(isinstance(record, Measurement | Prediction) for record in records):
            raise UsageError(subject, "these results have different columns", "Write one at a time")
        columns = min((sheet.columns for sheet in sheets), key=len)
        labels = ["model", *["predictor"] * (len({getattr(record, "predictor", None) for record in records}) > 1)]
        rows = [
            (*(getattr(each, label, None) for label in labels), *row[: len(columns)])
            for each, sheet in zip(records, sheets, strict=True)
            for row in sheet.rows
        ]
        sheets = [Sheet("Layers", (*labels, *columns), rows)]
    if not sheets[0].rows:
        raise EdgemeterError(subject, "it has no layers to list", "Measure with --profile")
    return sheets[0]


def _vlab(subject: str, records: Sequence[Record], target: Path, inputs: Sequence[StrPath]) -> list[Path]:
    """Several results each get a folder."""
    from edgemeter.reports.vlab import FILES, holds_other_logs, vlab_files

    found = [record for record in records if isinstance(record, Measurement)]
    if len(found) < len(records):
        raise EdgemeterError(subject, "a VLab report holds a measurement, and this is none", "Use --format html")
    if target.suffix.lower() == ".json" and not target.is_dir():
        if len(found) != 1:
            raise UsageError(target, f"a VLab report holds one result, and there are {len(found)}", "Name a folder")
        reports = [target]
    else:
        names = [f"{i}-" + re.sub(r"[^\w.-]", "_", Path(each.model).stem)[:60] for i, each in enumerate(found, 1)]
        reports = [target / (name if len(found) > 1 else "") / FILES[0] for name in names]
    places = [{name: path if name == FILES[0] else path.with_name(name) for name in FILES} for path in reports]
    for path in (path for place in places for path in place.values()):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_error(path.parent, error) from error
        check_output(path, inputs)
    for folder in (path.parent for path in reports if holds_other_logs(path.parent)):
        raise UsageError(
            folder, "it holds a user.log or an error.log that edgemeter did not write", "Name a new folder"
        )
    for each, place in zip(found, places, strict=True):
        for name, data in vlab_files(each).items():
            write_atomic(place[name], data)
    return reports
