"""What goes to standard output and standard error, and the exit status."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, TextIO

import click

from edgemeter.records.budget import MISSED, Verdict
from edgemeter.records.documents import encode_json
from edgemeter.records.errors import EdgemeterError, UsageError, printable
from edgemeter.reports.terminal import styled

_PARTICULARS = re.compile(r"(under )?[0-9][0-9.,e+]*( m?s| µs)?|such as .*")


def open_streams() -> None:
    """A closed standard stream becomes the null device, so that no file that is opened later takes its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def drop_unwritable_output() -> None:
    """Python would try it again as it exits, and print a traceback."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@dataclass
class Settings:
    """The options that come before the command."""

    debug: bool = False

    def trace(self, error: object) -> None:
        if self.debug and isinstance(error, BaseException):
            import traceback

            lines = "".join(traceback.format_exception(error)).splitlines()
            click.echo("\n".join(map(printable, lines)), err=True)


def say(kind: str, message: str) -> None:
    click.echo(printable(f"{kind}: {message}"), err=True)


def _takes_colour(stream: TextIO) -> bool:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return stream.isatty() and not plain and "utf" in (stream.encoding or "").lower()


class Output:
    def __init__(self, as_json: bool, *, spaced: bool = True) -> None:
        """`spaced` puts an empty line between results."""
        self.spaced, self._stream = spaced, sys.stdout
        context = click.get_current_context(silent=True)
        self._settings = (context and context.find_object(Settings)) or Settings()
        if context:  # what a library prints, as Ray does, is no result
            context.with_resource(redirect_stdout(sys.stderr))
        self._held: dict[tuple[str, str], list[str]] | None = None
        self.as_json, self.failed, self.over_budget, self._printed = as_json, False, False, False

    def result(self, record: Any, lines: Callable[[], list[str]]) -> None:
        if self.as_json:
            click.echo(encode_json(record, compact=False), self._stream)
        elif text := lines():
            text = styled(text) if self.spaced and _takes_colour(self._stream) else text
            click.echo(("\n" if self._printed else "") + "\n".join(text), self._stream)
            self._printed = self.spaced

    def warn(self, subject: str, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self._say("warning", subject, warning)

    def _say(self, kind: str, subject: str, message: str) -> None:
        line = f"{subject}: {message}" if subject else message
        if self._held is None:
            say(kind, line)
        else:
            self._held.setdefault((kind, _PARTICULARS.sub("", message)), []).append(line)

    @contextmanager
    def grouping(self) -> Iterator[None]:
        """Warnings that differ only in their subject and their figures are said once, at the end.

        A lone one is not said beside the missed budget that repeats it.
        """
        self._held = {}
        try:
            yield
        finally:
            held, self._held = self._held, None
            reasons = [gist for kind, gist in held if kind == "budget"]
            for (kind, gist), (first, *others) in held.items():
                if kind == "budget" or others or not any(each.endswith(gist) for each in reasons):
                    say(kind, f"{first} (and {len(others)} more like it)" if others else first)

    def error(self, model: str, message: object, lines: Callable[[], list[str]] = list, /, **more: Any) -> None:
        """`lines` show what was found all the same."""
        self.failed = True
        self._settings.trace(message)
        say("error", str(message))
        self.result({"model": model, **more, "error": str(message)}, lines)

    @contextmanager
    def guarding(self, model: str, **more: str) -> Iterator[None]:
        """One bad input does not stop the rest."""
        try:
            yield
        except UsageError:
            raise
        except EdgemeterError as error:
            self.error(model, error, **more)

    def gate(self, subject: str, verdict: Verdict | None, reason: str | None) -> None:
        if verdict in MISSED:
            self.over_budget = True
            self._say("budget", subject, str(reason))
        elif verdict == "close":
            self._say("warning", subject, str(reason))

    @property
    def status(self) -> int:
        return 1 if self.failed else 3 if self.over_budget else 0
