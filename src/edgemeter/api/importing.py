"""Turning other tools' logs into Measurements."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext

from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import MAX_TEXT_BYTES, StrPath, check_output, decode_text, open_input, refuse_stand_in
from edgemeter.records.results.measurement import (
    Measurement,
    is_measurement_text,
    parse_measurements,
    save_measurements,
)
from edgemeter.runtimes.log_files import read_log

STDIN = "-"


def import_logs(
    logs: StrPath | Iterable[StrPath],
    output: StrPath | None = None,
    *,
    on_error: Callable[[EdgemeterError], None] | None = None,
) -> list[Measurement]:
    """One Measurement for each run in the logs. `-` is standard input.

    A failed run or an unreadable log raises its error, unless `on_error` takes it.
    """
    paths = [logs] if isinstance(logs, str | os.PathLike) else list(logs)
    if output is not None:
        check_output(output, paths)
    found = []
    for result in (result for path in paths for result in read_results(path)):
        if isinstance(result, Measurement):
            found.append(result)
        elif on_error:
            on_error(result)
        else:
            raise result
    save_measurements(output, found)
    return found


def read_results(path: StrPath) -> list[Measurement | EdgemeterError]:
    """The runs in a log, a VLab report or a file of our own measurements. A bad one gives its error in its place."""
    try:
        return results_in(*read_bytes(path))
    except EdgemeterError as error:
        return [error]


def read_bytes(path: StrPath) -> tuple[str, bytes]:
    """The name to call it by, and its content."""
    name = "(standard input)" if path == STDIN else os.fspath(path)
    with nullcontext(sys.stdin.buffer) if path == STDIN else open_input(path) as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise EdgemeterError(name, f"larger than the limit of {MAX_TEXT_BYTES >> 20} MB", "Split the log")
    refuse_stand_in(name, data)
    return name, data


def results_in(name: str, data: bytes) -> list[Measurement | EdgemeterError]:
    if is_measurement_text(text := decode_text(name, data)):
        return list(parse_measurements(name, text))
    return read_log(name, data)
