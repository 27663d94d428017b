"""Temporary folders. One that a killed process left behind is removed by the next process that needs one."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

_PREFIX = "edgemeter-"
_MARK = ".edgemeter-scratch"  # holds the folder's own name, and is locked for as long as the folder is in use


class ScratchFolder:
    """It lasts until `cleanup`, or else as long as this object."""

    def __init__(self, parent: str | None = None) -> None:
        _remove_abandoned(parent or tempfile.gettempdir())
        self.name = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        mark = open(Path(self.name, _MARK), "wb", buffering=0)  # noqa: SIM115
        self.cleanup = weakref.finalize(self, _remove, self.name, mark, os.getpid())
        if _lock(mark):
            mark.write(os.fsencode(Path(self.name).name))

    def __enter__(self) -> str:
        return self.name

    def __exit__(self, *_: object) -> None:
        self.cleanup()


def _lock(mark: IO[bytes]) -> bool:
    """False if another holds it, or where there are no locks."""
    try:
        import fcntl

        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


def _remove(folder: str, mark: IO[bytes], owner: int) -> None:
    mark.close()
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _remove_abandoned(parent: str) -> None:
    for path in Path(parent).glob(f"{_PREFIX}*/{_MARK}") if hasattr(os, "getuid") else ():
        folder = path.parent
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink() and path.is_file():
                with open(path, "rb") as mark:
                    if mark.read(256) == os.fsencode(folder.name) and _lock(mark):
                        shutil.rmtree(folder, ignore_errors=True)
