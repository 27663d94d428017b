"""Naming memory or temporary space when that is what a converter, a quantizer or a runtime ran out of."""

import errno
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from edgemeter.records.errors import EdgemeterError

_NO_MEMORY = re.compile(
    r"bad_alloc|[Oo]ut of memory|Cannot allocate memory|Failed to allocate|Unable to allocate|MemoryError"
)
_NO_SPACE = re.compile(r"No space left|Disk quota exceeded|File too large")
_WRITE_FAILED = re.compile(r"serialization failed|[Ff]ailed to (?:write|save)|system error number 28")


class OutOfResource(EdgemeterError):
    """No other option would help."""


def shortage(model: str, error: BaseException | None) -> OutOfResource | None:
    """The libraries report these as errors of their own, often with no words, and C++ code with no number."""
    causes: list[BaseException] = []
    while error is not None and len(causes) < 10:
        causes.append(error)
        error = error.__cause__ or error.__context__
    if found := next((cause for cause in causes if isinstance(cause, OutOfResource)), None):
        return found
    text, folder = " ".join(map(str, causes)), tempfile.gettempdir()
    numbers = {getattr(cause, "errno", None) for cause in causes}
    if any(isinstance(cause, MemoryError) for cause in causes) or errno.ENOMEM in numbers or _NO_MEMORY.search(text):
        return OutOfResource(model, "there is not enough memory", "Close other programs, or use a larger machine")
    is_full = shutil.disk_usage(folder).free < 4096
    if _NO_SPACE.search(text) or _WRITE_FAILED.search(text) or (is_full and causes):
        fix = "Free some space there, or set TMPDIR to a folder with room for several copies of the model"
        return OutOfResource(model, f"there is no space left in the temporary folder {folder}", fix)
    return None


@contextmanager
def naming_shortages(model: str) -> Iterator[None]:
    """For work that writes only to the temporary folder."""
    try:
        yield
    except Exception as error:
        if (found := shortage(model, error)) and found is not error:
            raise found from None
        raise
