"""The build journal: a header line, then one line for each probe, appended as the build goes."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from edgemeter.graph.ops import OPS
from edgemeter.lowering.rows import SIZE_FIELDS
from edgemeter.lowering.rules.table import unknown_rules
from edgemeter.records.documents import decode_stored
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import write_error
from edgemeter.records.setup import Setup

FORMAT_VERSION = 2
NO_YARDSTICK = 0.001  # the reading of every burst of a runtime that runs no yardstick
_SYNC_EVERY_S = 5.0
_LARGEST = 1e13  # of a kernel's sizes

# No term of a build reads the batch or the frames, so a journal leaves them out.
_STORED_FIELDS = SIZE_FIELDS[: SIZE_FIELDS.index("batch")]
_LEFT_OUT = (1.0,) * (len(SIZE_FIELDS) - len(_STORED_FIELDS))

_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
# "interval" is trained on too. An "anchor" whose timing was too noisy to use is a "memory".
Use = Literal["train", "interval", "validate", "anchor", "memory"]


class Header(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgemeter.journal"
    version: int = FORMAT_VERSION
    setup: Setup
    rules: tuple[str, ...]
    size_fields: tuple[str, ...] = _STORED_FIELDS


class Peak(msgspec.Struct, frozen=True):
    """A network's memory, in a process of its own."""

    peak_mb: _Positive
    amounts: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e9)]]


class Sample(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One timed probe. It holds the kernels themselves, so it outlives changes to the recipes."""

    arm: str
    seed: int
    scale: float
    use: Use
    # Each burst's median, and the yardstick's readings before and after it, in ms.
    bursts: Annotated[list[tuple[_Positive, _Positive, _Positive]], msgspec.Meta(min_length=1)]
    kernels: list[tuple[str, tuple[float, ...], int]]
    cost_s: float  # of making, loading and timing it
    elapsed_s: float  # of the whole build, when it was done
    pick: int = 0  # which of the seed's candidates it is
    memory: Peak | None = None

    @property
    def is_probe(self) -> bool:
        """And not a probe's network, measured again in full."""
        return self.use not in ("anchor", "memory")

    @property
    def family(self) -> str:
        """Its generator."""
        return self.arm.partition("/")[0]

    @property
    def readings_ms(self) -> list[float]:
        """The yardstick's, from every burst."""
        return [reading for burst in self.bursts for reading in burst[1:]]

    @property
    def whole(self) -> bool:
        """Whether it is a whole network."""
        return "_network/" in self.arm


class Journal:
    """Holds a lock from opening to closing, so that two builds never share one."""

    def __init__(self, path: Path) -> None:
        self.path, self._synced = path, time.monotonic()
        self.header: Header | None = None
        self.samples: list[Sample] = []
        self.is_spent = False  # then it is deleted, once it is closed: Windows refuses to delete an open file
        self._is_new = not os.path.lexists(path)
        try:
            self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise write_error(path, error) from error
        try:
            self._lock()
            self._read()
        except BaseException:
            self._file.close()
            raise

    @property
    def elapsed_s(self) -> float:
        return max((sample.elapsed_s for sample in self.samples), default=0.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        empty = os.fstat(self._file.fileno()).st_size == 0
        self._file.close()
        if self.is_spent or (empty and self._is_new):
            self.path.unlink(missing_ok=True)

    def _lock(self) -> None:
        with contextlib.suppress(ImportError):
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise EdgemeterError(self.path, "another build is using it", "Wait for that one to finish") from None

    def _read(self) -> None:
        self._file.seek(0)
        data = self._file.read()
        fix = "Delete it to start the build afresh"
        *lines, torn = data.split(b"\n")
        if not lines and not b'{"format":"edgemeter.journal"'.startswith(torn[:29]):
            raise EdgemeterError(self.path, "not an edgemeter journal", fix)
        if lines:
            self.header = decode_stored(self.path, lines[0], "journal", FORMAT_VERSION, Header, fix)
            if unknown_rules(self.header.rules):
                raise EdgemeterError(self.path, "line 1 is damaged, or names a rule of a later release", fix)
            decoder = msgspec.json.Decoder(Sample)
            for number, line in enumerate(lines[1:], 2):
                try:
                    self.samples += [_checked(decoder.decode(line), self.header)] if line.strip() else []
                except (msgspec.DecodeError, ValueError) as error:
                    raise EdgemeterError(
                        self.path, f"line {number} is damaged", "Delete that line or the file"
                    ) from error
        self._file.truncate(len(data) - len(torn))  # a line that a kill cut short

    def begin(self, header: Header) -> None:
        self.header = header
        self._write([header])

    def add(self, samples: list[Sample]) -> None:
        self.samples += samples
        self._write([_with_sizes(sample, lambda size: size[: len(_STORED_FIELDS)]) for sample in samples])

    def _write(self, records: list[Header] | list[Sample]) -> None:
        data = memoryview(b"".join(msgspec.json.encode(record) + b"\n" for record in records))
        try:
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > _SYNC_EVERY_S:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise write_error(self.path, error) from error


def _checked(sample: Sample, header: Header) -> Sample:
    for kind, size, times in sample.kernels or [("", (), 0)]:
        is_kind = kind.count("/") == 2 and kind.split("/")[0] in OPS and 0 <= times <= _LARGEST
        is_size = len(size) == len(_STORED_FIELDS) and min(size) >= 0 and 0 < max(size) <= _LARGEST
        if header.size_fields != _STORED_FIELDS or not (is_kind and is_size):
            raise ValueError("not a kernel")
    sample = _with_sizes(sample, lambda size: size + _LEFT_OUT)
    return _from_version_1(sample) if header.version == 1 else sample


def _with_sizes(sample: Sample, resized: Callable[[tuple[float, ...]], tuple[float, ...]]) -> Sample:
    kernels = [(kind, resized(size), times) for kind, size, times in sample.kernels]
    return msgspec.structs.replace(sample, kernels=kernels)


def _from_version_1(sample: Sample) -> Sample:
    """It does not say what share of a concatenation changes its scale. All of it is assumed to."""
    edge, kernels = SIZE_FIELDS.index("edge"), []
    for kind, size, times in sample.kernels:
        if kind.startswith("concat/") and kind.endswith("/rescaled") and not size[edge]:
            size = (*size[:edge], 1.0, *size[edge + 1 :])
        kernels.append((kind, size, times))
    return msgspec.structs.replace(sample, kernels=kernels)
