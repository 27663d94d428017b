"""Finding the model in a tarball or a zip file. Only `unpack` writes to disk."""

import errno
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from edgemeter.formats.foreign import PYTORCH_EXPORT, refuse_by_name
from edgemeter.formats.tflite import bundles
from edgemeter.records.errors import EdgemeterError, brief, some
from edgemeter.records.files import write_error

MAX_MEMBERS = 10_000
MAX_MEMBER_BYTES = 2 << 30
MAX_UNPACKED_BYTES = 16 << 30

# A published tarball often holds one network several times. The earliest ending here is read.
_ENDINGS = ("saved_model.pb", ".pb", "saved_model.pbtxt", ".onnx", ".tflite", ".meta", ".pbtxt", ".gguf", ".param")
_IN_A_BUNDLE = "tf_lite_prefill_decode"  # a language model, beside its embedder and its tokenizer
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)
_Members = dict[str, tuple[int, Callable[[], Any]]]  # each regular file's size, and a function that opens it


def model_among(subject: str, names: Sequence[str]) -> str:
    """The one file that holds the model, among those of an archive or a folder."""
    visible = [name for name in names if not PurePosixPath(name).name.startswith((".", "fingerprint", "keras_meta"))]
    for ending in (_IN_A_BUNDLE, *_ENDINGS):
        if found := sorted(name for name in visible if name.lower().endswith(ending)):
            if len(found) > 1:
                raise EdgemeterError(subject, f"it holds several models ({some(found)})", "Name one, unpacked")
            return found[0]
    if any(name.endswith(".pkl") for name in names):
        raise EdgemeterError(subject, "this is a PyTorch pickle, which is never loaded", PYTORCH_EXPORT)
    if "config.json" in names and os.path.isdir(subject):
        raise EdgemeterError(subject, "this is a Hugging Face folder", f"Name it as hf:{subject}")
    is_package = "Manifest.json" in names and "Data" in names  # Core ML's, whose model lies deeper
    refuse_by_name(subject, [*names, *[".mlmodel"] * is_package])
    raise EdgemeterError(subject, "it holds no model", "Name a model's file, or a SavedModel's folder")


def read_member(path: str) -> tuple[str, bytes]:
    """The model's name in the archive, and its bytes."""
    with _members(path) as members:
        chosen = _choose(path, members, None)
        return chosen, members[chosen][1]().read()


def unpack(path: str, folder: str, member: str | None = None) -> tuple[str, str]:
    """Write the model and the regular files around it. Returns its name in the archive, and its path."""
    with _members(path) as members:
        chosen = _choose(path, members, member)
        home = PurePosixPath(chosen).parent
        for name, (_, open_member) in members.items():
            if PurePosixPath(name).is_relative_to(home):
                parts = PurePosixPath(name).relative_to(home).parts
                if parts and not any(part in ("..", "/") or "\\" in part or ":" in part for part in parts):
                    os.makedirs(os.path.join(folder, *parts[:-1]), exist_ok=True)
                    with open(os.path.join(folder, *parts), "wb") as file:
                        shutil.copyfileobj(open_member(), file)
    return chosen, os.path.join(folder, PurePosixPath(chosen).name)


def _choose(path: str, members: _Members, member: str | None) -> str:
    named = [name for name in members if member and f"/{name}".endswith(f"/{member.removeprefix('./')}")]
    if member and len(named) != 1:
        raise EdgemeterError(path, f"no one member is called {member!r}", f"Use one of: {some(list(members), 10)}")
    chosen = named[0] if member else model_among(path, list(members))
    _check_member(path, chosen, members[chosen][0])
    return chosen


class _Span:
    """Some of an open file's bytes."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._end = file, end
        file.seek(start)

    def read(self, count: int = MAX_MEMBER_BYTES) -> bytes:
        return self._file.read(min(count, self._end - self._file.tell()))


@contextmanager
def _members(path: str) -> Iterator[_Members]:
    if bundles.is_bundle(path):
        with open(path, "rb") as file:
            spans = bundles.sections(path).items()
            yield {name: (end - start, partial(_Span, file, start, end)) for name, (start, end) in spans}
        return
    if not tarfile.is_tarfile(path):
        if not zipfile.is_zipfile(path):
            raise EdgemeterError(path, "this is a compressed file, but not a whole tarball", "Unpack it first")
        names = [name for name in zip_names(path) if not name.endswith("/")]
        with _reading(path), zipfile.ZipFile(path) as zipped:
            yield {name: (zipped.getinfo(name).file_size, partial(zipped.open, name)) for name in names}
        return
    with _reading(path), tarfile.open(path) as archive:
        members: _Members = {}
        total = 0
        for count, member in enumerate(archive, 1):
            total += member.size
            _check(path, count, total)
            if member.isfile() and not member.issparse():
                members[member.name] = member.size, partial(archive.extractfile, member)
        yield members


def zip_names(path: str) -> list[str]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        _check(path, len(archive.infolist()), sum(member.file_size for member in archive.infolist()))
        return archive.namelist()


def zip_member(path: str, name: str, limit: int = MAX_MEMBER_BYTES) -> bytes:
    with _reading(path), zipfile.ZipFile(path) as archive:
        _check_member(path, name, archive.getinfo(name).file_size, limit)
        return archive.read(name)


def _check(path: str, members: int, total: int) -> None:
    if members > MAX_MEMBERS or total > MAX_UNPACKED_BYTES:
        cause = f"past the limit of {MAX_MEMBERS:,} members or {MAX_UNPACKED_BYTES >> 30} GB unpacked"
        raise EdgemeterError(path, cause, "Unpack the model and name it")


def _check_member(path: str, name: str, size: int, limit: int = MAX_MEMBER_BYTES) -> None:
    if size > limit:
        raise EdgemeterError(path, f"{name} is larger than the limit of {limit >> 20:,} MB", "Check the archive")


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise write_error(tempfile.gettempdir(), OSError(errno.ENOSPC, "no space left")) from error
        if isinstance(error, NotImplementedError) or "is encrypted" in str(error):
            cause = f"the archive is encrypted, or packed by a method that Python lacks ({brief(error, 80)})"
            raise EdgemeterError(path, cause, "Unpack the model and name it") from error
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # the system's, not the archive's
            raise
        cause = f"the archive is cut short or damaged ({brief(error, 80)})"
        raise EdgemeterError(path, cause, "Download it again") from error
