"""Turning other tools' logs into Measurements."""

import os
import sys
from collections.abc import Callable, Iterable

from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import (
    StrPath,
    check_output,
    decode_text,
    read_bytes,
    text_bytes,
)
from edgemeter.records.results.measurement import (
    Measurement,
    is_measurement_text,
    parse_measurements,
    save_measurements,
)
from edgemeter.runtimes.log_files import read_log

STDIN = "-"


def import_logs(
    logs: StrPath | Iterable[StrPath], output: StrPath | None, on_error: Callable[[EdgemeterError], None] | None
) -> list[Measurement]:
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
        return results_in(*read_input(path))
    except EdgemeterError as error:
        return [error]


def read_input(path: StrPath) -> tuple[str, bytes]:
    """The name to call it by, and its content."""
    if path == STDIN:
        return (name := "(standard input)"), text_bytes(name, sys.stdin.buffer)
    return os.fspath(path), read_bytes(path)


def results_in(name: str, data: bytes) -> list[Measurement | EdgemeterError]:
    if is_measurement_text(text := decode_text(name, data)):
        return list(parse_measurements(name, text))
    return read_log(name, data)
