"""The errors that users see: one line with the subject, the cause and the fix."""

import os
import re
import sys

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# Control characters, the marks that reorder text, and the bytes of a file name that is not UTF-8.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` on one line. What a terminal, a browser or a spreadsheet would act on is shown as an escape."""
    return _ACTIVE.sub(lambda found: " " if found[0] in "\t\n\r" else ascii(found[0])[1:-1], text)


def notify(message: str) -> None:
    """Tell the user, without stopping."""
    print(printable(f"note: {message}"), file=sys.stderr, flush=True)


def brief(message: object, limit: int = 300) -> str:
    """Another program's message, cut down to fit inside one of ours."""
    text = " ".join(printable(_COLOUR.sub("", str(message))).split()).rstrip(".")
    return text if len(text) <= limit else text[: limit - 3] + "..."


def some(names: list[str], limit: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


class EdgemeterError(Exception):
    """A problem with an input, an option or the device, and what to do about it."""

    def __init__(self, subject: str | os.PathLike[str], cause: str, fix: str) -> None:
        super().__init__(os.fspath(subject), cause, fix)
        self.subject, self.cause, self.fix = os.fspath(subject), cause, fix

    def __str__(self) -> str:
        return printable(f"{self.subject}: {self.cause}. {self.fix}.")


class UsageError(EdgemeterError):
    """An option that is wrong whatever the model."""


class RunError(EdgemeterError):
    """The runtime refused a model, crashed on it or ran out of time."""


class LinkError(EdgemeterError):
    """The connection to a device failed, and trying again may mend it."""


class InternalError(EdgemeterError):
    """A fault in edgemeter or a plug-in, whatever the input. The fuzzers fail on it."""

    @staticmethod
    def of(subject: str, error: BaseException) -> "InternalError":
        cause = f"internal error ({type(error).__name__}: {brief(error, 160)})"
        found = InternalError(subject, cause, "Put --debug before the command, and report the traceback as a bug")
        found.__cause__ = error
        return found
