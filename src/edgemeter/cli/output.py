"""What goes to standard output and standard error, and the exit status."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from edgemeter.records.errors import EdgemeterError, UsageError, printable

_PLAIN_PROGRESS_EVERY_S = 15.0


def say(kind: str, message: str) -> None:
    click.echo(printable(f"{kind}: {message}"), err=True)


class Output:
    def __init__(self, as_json: bool) -> None:
        self.as_json, self.failed, self.over_budget, self._printed = as_json, False, False, False

    def result(self, record: dict[str, Any], lines: Callable[[], list[str]]) -> None:
        if self.as_json:
            click.echo(json.dumps(_finite(record)))
        elif text := lines():
            click.echo("\n" * self._printed + "\n".join(text))
            self._printed = True

    def warn(self, subject: str, warnings: Iterable[str]) -> None:
        for warning in warnings:
            say("warning", f"{subject}: {warning}" if subject else warning)

    def error(self, model: str, message: object, **more: str) -> None:
        self.failed = True
        say("error", str(message))
        self.result({"model": model, **more, "error": str(message)}, list)

    @contextmanager
    def guarding(self, model: str, **more: str) -> Iterator[None]:
        """One bad input does not stop the rest."""
        try:
            yield
        except UsageError:
            raise
        except EdgemeterError as error:
            self.error(model, error, **more)

    def miss_budget(self, message: str) -> None:
        self.over_budget = True
        say("budget", message)

    @property
    def status(self) -> int:
        return 1 if self.failed else 3 if self.over_budget else 0


def _finite(value: Any) -> Any:
    """JSON has no NaN, and a model's scale can be one."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def progress() -> Iterator[Callable[[float, str], None]]:
    """Takes the share done and a text. Draws only when called, since a drawing thread would disturb the timings."""
    last, last_stage = time.monotonic(), ""
    if not sys.stderr.isatty():

        def log(share: float, text: str) -> None:
            nonlocal last, last_stage
            stage = text.split(",")[0]
            if time.monotonic() - last > _PLAIN_PROGRESS_EVERY_S or stage != last_stage:
                click.echo(f"{min(share, 1):4.0%} {text}", err=True)
                last, last_stage = time.monotonic(), stage

        yield log
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=1)

        def draw(share: float, text: str) -> None:
            nonlocal last, last_stage
            stage = text.split(",")[0]
            if time.monotonic() - last > 0.5 or stage != last_stage:
                bar.update(task, completed=share, description=text, refresh=True)
                last, last_stage = time.monotonic(), stage

        yield draw
