"""The exported folder and its manifest. It appears whole or not at all."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edgemeter.prepare.checking import Array
from edgemeter.prepare.weights.stored import Weight
from edgemeter.records.errors import UsageError
from edgemeter.records.files import StrPath, keep_permissions, scratch_beside, write_error

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.tensors: list[dict[str, Any]] = []
        self._files: dict[str, str] = {}  # by their lower case, which is all that some file systems tell apart

    def add(self, weight: Weight, file: str | None = None) -> str:
        """Returns the file's path in the folder. A tensor's name never leads out of it."""
        stem = re.sub(r"[^A-Za-z0-9_\-]+", "_", weight.name).strip("_-")[-120:] or "tensor"
        names = (f"{stem}_{count}.npy" if count else f"{stem}.npy" for count in range(len(self._files) + 1))
        file = file or next(name for name in names if name.lower() not in self._files)
        array = np.asarray(weight.array, weight.array.dtype.newbyteorder("<"), order="C")
        np.save(self._place(file), array, allow_pickle=False)
        per_axis = weight.axis is not None
        scale, zero_point = (
            None if each is None else each.tolist() if per_axis else each.flat[0].item()
            for each in (weight.scales, weight.zero_points)
        )
        entry = {
            "name": weight.name,
            "file": file,
            "shape": array.shape,
            "dtype": array.dtype.name,
            "layout": weight.layout,
        }
        self.tensors.append(
            entry | {"used_by": weight.used_by, "scale": scale, "zero_point": zero_point, "axis": weight.axis}
        )
        return file

    def load(self, file: str) -> Array:
        return np.asarray(np.load(self.root / file, allow_pickle=False))

    def add_text(self, file: str, text: str) -> None:
        self._place(file).write_text(text, "utf-8")

    def finish(self, **more: Any) -> int:
        """Writes the manifest, and returns the size of all the files."""
        stamp = {"format": "edgemeter.weights", "version": FORMAT_VERSION, **more}
        self.add_text(
            MANIFEST, json.dumps(stamp | {"tensors": self.tensors, "files": [*self._files.values()]}, indent=1) + "\n"
        )
        return sum((self.root / file).stat().st_size for file in self._files.values())

    def _place(self, file: str) -> Path:
        self._files[file.lower()] = file
        (self.root / file).parent.mkdir(parents=True, exist_ok=True)
        return self.root / file


def check_folder(path: StrPath, inputs: list[StrPath]) -> None:
    """It must be new, empty, or an earlier export and nothing else."""
    target = Path(path).resolve()
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise UsageError(path, "the folder around it is missing or read-only", "Create it, or choose another")
    if not target.exists():
        return
    try:
        manifest = json.loads((target / MANIFEST).read_bytes())
        ours = {MANIFEST, *manifest["files"]} if manifest["format"] == "edgemeter.weights" else set()
    except (OSError, ValueError, LookupError, TypeError):
        ours = set()
    folders = {parent.as_posix() for name in ours for parent in Path(str(name)).parents}
    foreign = (
        each.is_symlink() or each.relative_to(target).as_posix() not in (folders if each.is_dir() else ours)
        for each in target.rglob("*")
    )
    if not target.is_dir() or any(foreign) or any(Path(tensor).resolve().is_relative_to(target) for tensor in inputs):
        raise UsageError(path, "it already holds other files", "Name a new or an empty folder")


@contextmanager
def new_folder(path: StrPath) -> Iterator[Folder]:
    """It takes the place of an earlier export, and the permissions of that folder and of its files."""
    target = Path(path).resolve()
    staging, old = scratch_beside(target), scratch_beside(target)
    try:
        staging.mkdir()
        keep_permissions(target, staging)
        yield Folder(staging)
        check_folder(path, [])  # again: the user may have put a file there in the meantime
        for each in staging.rglob("*"):
            keep_permissions(target / each.relative_to(staging), each)
        if target == Path.cwd():  # which a shell would be left outside of
            shutil.copytree(staging, target, dirs_exist_ok=True)
            return
        if target.exists():
            target.rename(old)
        staging.rename(target)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for each in (staging, old):
            shutil.rmtree(each, ignore_errors=True)
