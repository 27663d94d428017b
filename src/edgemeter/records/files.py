"""Reading inputs and writing results, with errors that name the cause."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import BinaryIO

from edgemeter.records.errors import EdgemeterError, UsageError, brief

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 << 20
COMMENT_MARKS = ("#", "//", "```")

_BLANK_BYTES = 4096
_STAND_INS = (
    (("version https://git-lfs",), "a Git LFS pointer", "Run `git lfs pull`"),
    (("<!doctype", "<html", "<head", "<?xml"), "a web page", "Download the raw file"),
)


def home() -> Path:
    """The folder of stored predictors."""
    if override := os.environ.get("EDGEMETER_HOME"):
        return Path(override).expanduser()
    import platformdirs

    return platformdirs.user_data_path("edgemeter", appauthor=False)


def is_utf8(name: str) -> bool:
    """Python holds the other bytes of a file's name as lone surrogates, which C++ libraries refuse."""
    return not re.search("[\ud800-\udfff]", name)


def open_input(path: StrPath) -> BufferedReader:
    """Open a regular, non-empty file."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise EdgemeterError(path, "this is a folder", "Name a file")
        if not stat.S_ISREG(status.st_mode):
            raise EdgemeterError(path, "this is not a regular file", "Save it to a file first")
        if status.st_size == 0:
            raise EdgemeterError(path, "the file is empty", "Copy or create it again")
        return open(path, "rb")
    except FileNotFoundError:
        raise EdgemeterError(path, "no such file", "Check the path") from None
    except (OSError, ValueError) as error:
        raise EdgemeterError(path, f"cannot be read ({_reason(error)})", "Check the path") from error


def refuse_stand_in(path: StrPath, head: bytes) -> None:
    """For what a download or a checkout leaves in place of a file."""
    start = decode_unicode(head[:512]).lstrip().lower()
    for prefixes, what, fix in _STAND_INS:
        if start.startswith(prefixes):
            raise EdgemeterError(path, f"this is {what}", fix)
    if len(head) >= 64 and not head[:_BLANK_BYTES].strip(b"\0"):
        raise EdgemeterError(
            path, "it begins with nothing but zeros, as an unfinished download does", "Download it again"
        )


def sha256(path: StrPath) -> str:
    import hashlib

    with open_input(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_bytes(path: StrPath) -> bytes:
    """Of a text file."""
    with open_input(path) as file:
        return text_bytes(path, file)


def text_bytes(name: StrPath, file: BinaryIO) -> bytes:
    data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise EdgemeterError(name, f"larger than the limit of {MAX_TEXT_BYTES >> 20} MB", "Check the path, or split it")
    refuse_stand_in(name, data)
    return data


def read_text(path: StrPath) -> str:
    """A text file in whichever encoding an editor or a spreadsheet saved it."""
    return decode_text(path, read_bytes(path))


def decode_text(path: StrPath, data: bytes) -> str:
    from ftfy import guess_bytes

    try:
        return _without_marks(guess_bytes(data)[0])
    except UnicodeDecodeError as error:
        raise EdgemeterError(path, "its UTF-16 text is cut short or damaged", "Save it again, as UTF-8") from error


def decode_unicode(data: bytes) -> str:
    """For JSON, which is always Unicode, and for telling a file by its first bytes."""
    return _without_marks(data.decode(json.detect_encoding(data), "replace"))


def _without_marks(text: str) -> str:
    """Byte-order marks, and the NUL and Ctrl-Z that serial consoles and old tools leave."""
    return text.replace("\ufeff", "").replace("\0", "").replace("\x1a", "")


def lines_of(path: StrPath, file: BinaryIO, encoding: str) -> Iterator[str]:
    text = TextIOWrapper(file, encoding, "replace")
    for number, line in enumerate(iter(lambda: text.readline(MAX_TEXT_BYTES), ""), 1):
        if len(line) >= MAX_TEXT_BYTES:
            cause = f"line {number} is longer than the limit of {MAX_TEXT_BYTES >> 20} MB"
            raise EdgemeterError(path, cause, "Check the path")
        yield _without_marks(line)


def text_lines(path: StrPath) -> Iterator[tuple[int, str]]:
    """The numbered lines of a JSON Lines file of any size."""
    with open_input(path) as file:
        yield from enumerate(lines_of(path, file, json.detect_encoding(file.peek(4))), 1)


def plain_lines(text: str) -> str:
    """With one kind of line end."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def without_comments(text: str) -> str:
    """Text as it is pasted, with lines that are comments or Markdown fences left empty."""
    return re.sub(rf"(?m)^[ \t]*({'|'.join(COMMENT_MARKS)}).*", "", text)


def check_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse an output that cannot be written, before any long work starts."""
    if "\0" in os.fspath(path):
        raise UsageError(path, "the output's name holds a NUL character", "Choose another name")
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise UsageError(path, "the output is a folder", "Name a file")
    if not target.parent.is_dir():
        raise UsageError(path, "the output's folder does not exist", "Create it first")
    if os.path.exists(path) and not target.is_file():
        raise UsageError(path, "the output is not a regular file", "Name a file")
    if not os.access(target.parent, os.W_OK):
        raise UsageError(path, "the output's folder is read-only", "Choose another folder")
    if target.exists():
        if any(os.path.exists(other) and target.samefile(other) for other in inputs):
            raise UsageError(path, "the output would overwrite an input", "Choose another name")
        if not os.access(target, os.W_OK):
            raise UsageError(path, "the output is a read-only file", "Choose another name")


def write_atomic(path: StrPath, data: bytes) -> None:
    """Leave either the old file or the whole new one. A symbolic link is followed, and a file keeps its mode."""
    target = Path(os.path.realpath(path))
    scratch = scratch_beside(target)
    try:
        with open(scratch, "xb") as file:
            keep_permissions(target, scratch)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def scratch_beside(target: Path) -> Path:
    return target.with_name(f".edgemeter-{os.urandom(6).hex()}.tmp")


def keep_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode of `old`, if that exists, and its owner and group as far as this user may."""
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    for owner in (status.st_uid, -1) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(new, owner, status.st_gid)
    with contextlib.suppress(PermissionError):  # as on FAT, which has no modes
        new.chmod(stat.S_IMODE(status.st_mode))


def write_error(path: StrPath, error: OSError) -> EdgemeterError:
    return EdgemeterError(path, f"cannot be written ({_reason(error)})", "Free space or choose another folder")


def _reason(error: Exception) -> str:
    return brief(getattr(error, "strerror", None) or error)
