"""Reading inputs and writing results, with errors that name the cause."""

import codecs
import contextlib
import math
import os
import re
import stat
from collections.abc import Iterable, Iterator
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import msgspec

from edgemeter.records.errors import EdgemeterError, UsageError, brief

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

StrPath = str | os.PathLike[str]
T = TypeVar("T")

MAX_TEXT_BYTES = 256 << 20
COMMENT_MARKS = ("#", "//", "```")

_BLANK_BYTES = 4096
_HEAD_BYTES = 1 << 16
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
    start = decode_text(head[:512]).lstrip().lower()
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


def read_text(path: StrPath) -> str:
    """A text file in whichever encoding an editor or a spreadsheet saved it."""
    with open_input(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
            raise EdgemeterError(path, f"larger than the limit of {MAX_TEXT_BYTES >> 20} MB", "Check the path")
        refuse_stand_in(path, data := file.read())
        return decode_text(data)


def decode_text(data: bytes) -> str:
    return _without_marks(str(_as_text(data)))


def _as_text(data: bytes) -> "CharsetMatch":
    """UTF-16 by its byte-order mark, else the first encoding that fits. Latin-1 fits any bytes.

    Samples of one character keep the library from judging by how natural the text looks, which logs do not.
    """
    from charset_normalizer import from_bytes

    data = data.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")
    encodings = ["utf_8", "utf_16", "cp1252", "latin_1"]
    return from_bytes(data, 1, 1, math.inf, encodings, preemptive_behaviour=False)[0]


def _without_marks(text: str) -> str:
    """Byte-order marks, and the NUL and Ctrl-Z that serial consoles and old tools leave."""
    return text.replace("\ufeff", "").replace("\0", "").replace("\x1a", "")


def encoding_of(file: BinaryIO) -> str:
    """Of a JSON Lines file, by its head. A long one is cut before a brace, so that no character is cut in two."""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    return _as_text(head if len(head) < _HEAD_BYTES else head[: head.rfind(b"{") // 2 * 2]).encoding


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
        yield from enumerate(lines_of(path, file, encoding_of(file)), 1)


def plain_lines(text: str) -> str:
    """With one kind of line end."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def without_comments(text: str) -> str:
    """Text as it is pasted, with lines that are comments or Markdown fences left empty."""
    return re.sub(rf"(?m)^[ \t]*({'|'.join(COMMENT_MARKS)}).*", "", text)


def decode_json(text: str, shape: Any = Any) -> Any:
    """Python writes NaN and Infinity, which are not JSON; they are read as null. Raises msgspec.DecodeError."""
    try:
        return msgspec.json.decode(text, type=shape)
    except RecursionError:
        raise msgspec.DecodeError("nested too deeply") from None
    except msgspec.DecodeError as error:
        import json

        try:
            return msgspec.json.decode(msgspec.json.encode(json.loads(text)), type=shape)
        except (ValueError, RecursionError, OverflowError):
            raise error from None


def encode_json(record: Any) -> bytes:
    """A file name that is not UTF-8 holds lone surrogates, which only the standard library writes, as escapes."""
    try:
        return msgspec.json.encode(record)
    except UnicodeError:
        return ascii_json(record).encode()


def ascii_json(record: Any) -> str:
    """With null for NaN, as msgspec writes it."""
    import json

    return json.dumps(json.loads(json.dumps(msgspec.to_builtins(record)), parse_constant=lambda _: None))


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


class _Stamp(msgspec.Struct):
    format: str = ""
    version: int = 0


def decode_stored(path: StrPath, text: str | bytes, kind: str, version: int, shape: type[T], fix: str) -> T:
    """Decode one JSON document of ours, after checking that it is a `kind` that this release reads."""
    expected = f"edgemeter.{kind}"
    try:
        stamp = _decode_encoded(text, _Stamp)
    except (msgspec.DecodeError, RecursionError, ValueError):
        ours = expected in str(text[:200])
        cause = f"the {kind} is cut short or damaged" if ours else f"not an edgemeter {kind}"
        raise EdgemeterError(path, cause, fix) from None
    if stamp.format != expected:
        raise EdgemeterError(path, f"not an edgemeter {kind}", fix)
    if stamp.version > version:
        cause = f"{kind} format {stamp.version} is newer than this release reads ({version})"
        raise EdgemeterError(path, cause, "Upgrade edgemeter")
    try:
        return _decode_encoded(text, shape)
    except (msgspec.DecodeError, ValueError) as error:
        raise EdgemeterError(path, f"the {kind} is damaged ({brief(error)})", fix) from error


def _decode_encoded(text: str | bytes, shape: type[T]) -> T:
    """The reverse of `encode_json`."""
    if isinstance(text, str) and "\\udc" in text:
        import json

        return msgspec.convert(json.loads(text), shape)
    return msgspec.json.decode(text, type=shape)
