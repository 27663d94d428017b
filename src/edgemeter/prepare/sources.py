"""What the user named as a model: its format, its real file, and every file that must not be overwritten."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgemeter.formats.archives import unpack
from edgemeter.formats.format import Format
from edgemeter.formats.hub import is_named
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.reading import model_file
from edgemeter.formats.recognising import ARCHIVE, recognise_file, recognise_object
from edgemeter.formats.tensorflow.checkpoints import checkpoint_prefix
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.scratch import ScratchFolder

MEMBER = re.compile(r"(.+\.(?:tgz|tar|gz|xz|bz2|zip)):(.+)", re.IGNORECASE)


@dataclass(slots=True)
class Source:
    name: str
    format: Format
    path: str = ""
    held: Any = None  # a framework's own object, which has no path
    files: list[str] = field(default_factory=list)
    guarded: list[StrPath] = field(default_factory=list)  # other inputs of the command
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _scratch: ScratchFolder | None = None

    def scratch(self, name: str) -> str:
        """A path in a private folder, which lasts as long as this object."""
        self._scratch = self._scratch or ScratchFolder()
        return os.path.join(self._scratch.name, name)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Scratch files that are made meanwhile are removed at its end."""
        kept = self._scratch
        self._scratch = folder = ScratchFolder()
        try:
            yield
        finally:
            self._scratch = kept
            folder.cleanup()

    def size(self) -> int | None:
        return sum(os.path.getsize(path) for path in set(self.files) if os.path.isfile(path)) or None


def with_weights(model: Any, shapes: InputShapes | None, random_weights: bool) -> tuple[Any, InputShapes | None]:
    """A named model is built, at these shapes. Any other is returned with them."""
    if not is_named(model):
        if random_weights:
            raise UsageError(
                "--random-weights", "this model has weights of its own", "Use it for timm:, torchvision: or hf:"
            )
        return model, shapes
    from edgemeter.formats.torch.named import build

    return build(model, shapes or {}, "random" if random_weights else "pretrained"), None


def open_source(model: Any) -> Source:
    """A member of an archive is named as `ARCHIVE:MEMBER`, and a checkpoint by its prefix too."""
    if is_named(model):
        raise EdgemeterError(model, "this command takes a file", "Write one with `edgemeter convert MODEL -o FILE`")
    if isinstance(model, Graph):
        if model.path is None and not os.path.isfile(model.name):
            raise EdgemeterError(model.name, "this Graph has no file of its own", "Pass the model itself, or its path")
        model = model.name if model.path is None or os.path.isdir(model.name) else model.path
    if not isinstance(model, str | os.PathLike):
        return _of_object(model)
    name = path = os.fspath(model)
    member = None
    if not os.path.exists(path) and (named := MEMBER.fullmatch(path)):
        path, member = named.groups()
    elif not os.path.exists(path) or re.search(r"\.(index|data-\d+-of-\d+)$", path):
        path = meta if os.path.isfile(meta := checkpoint_prefix(path) + ".meta") else path
    elif os.path.isdir(path):
        path = model_file(path)
    source = Source(name, recognise_file(path), path, files=[path])
    if source.format is ARCHIVE:
        member, source.path = unpack(path, source.scratch("unpacked"), member)
        source.format = recognise_file(source.path, f"{path}:{member}")
        source.notes.append(f"its member {member} was read")
        if source.format is ARCHIVE:
            raise EdgemeterError(name, "an archive inside another", "Unpack it first")
    return source


def _of_object(model: Any) -> Source:
    source = Source(*recognise_object(model), held=model)
    if source.format.is_exported:  # the runtimes and the quantizers take files
        source.path = source.scratch(f"model.{source.format.name}")
        Path(source.path).write_bytes(model.SerializeToString())
    return source
