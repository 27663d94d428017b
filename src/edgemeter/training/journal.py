"""The build journal: a header line, then one line for each probe, appended as the build goes."""

import contextlib
import os
import time
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from edgemeter.lowering.rows import Row
from edgemeter.lowering.rules.table import unknown_rules
from edgemeter.records.documents import as_plain, decode_stored, from_text
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import write_error
from edgemeter.records.setup import Setup
from edgemeter.training.stored_sizes import STORED_FIELDS, from_stored, to_stored

FORMAT_VERSION = 2
NO_YARDSTICK = 0.001  # every reading in the journal of a llama.cpp build from before it had a yardstick
_SYNC_EVERY_S = 5.0
_LARGEST = 1e13  # of a kernel's sizes

_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
# "interval" is trained on too. An "anchor" whose timing was too noisy to use is a "memory".
Use = Literal["train", "interval", "validate", "anchor", "memory"]


class Header(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgemeter.journal"
    version: int = FORMAT_VERSION
    setup: Setup
    rules: tuple[str, ...]
    size_fields: tuple[str, ...] = STORED_FIELDS


class Peak(msgspec.Struct, frozen=True):
    """A network's memory, in a process of its own."""

    peak_mb: _Positive
    amounts: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e9)]]
    runtime_mb: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None


class Sample(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One timed probe. It holds the kernels themselves, so it outlives changes to the recipes."""

    arm: str
    seed: int
    scale: float
    use: Use
    # Each burst's median, and the yardstick's readings before and after it, in ms.
    bursts: Annotated[list[tuple[_Positive, _Positive, _Positive]], msgspec.Meta(min_length=1)]
    kernels: list[Row]
    cost_s: float  # of making, loading and timing it
    elapsed_s: float  # of the whole build, when it was done
    pick: int = 0  # which of the seed's candidates it is
    memory: Peak | None = None
    memory_yardstick_ms: _Positive | None = None  # of a network that was measured again in full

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
        self.path = path
        self._synced = time.monotonic()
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
            decoder = msgspec.json.Decoder(Sample, dec_hook=from_text)
            for number, line in enumerate(lines[1:], 2):
                try:
                    self.samples += [_unpacked(decoder.decode(line), self.header)] if line.strip() else []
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
        self._write(list(map(_packed, samples)))

    def _write(self, records: list[Header] | list[Sample]) -> None:
        data = memoryview(b"".join(msgspec.json.encode(record, enc_hook=as_plain) + b"\n" for record in records))
        try:
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > _SYNC_EVERY_S:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise write_error(self.path, error) from error


def _unpacked(sample: Sample, header: Header) -> Sample:
    if header.size_fields != STORED_FIELDS or not sample.kernels:
        raise ValueError("no kernels")
    for _, size, times in sample.kernels:
        if not (min(size) >= 0 and 0 < max(size) <= _LARGEST and 0 <= times <= _LARGEST):
            raise ValueError("not a kernel")
    kernels = [(key, from_stored(key, size, header.version), times) for key, size, times in sample.kernels]
    return msgspec.structs.replace(sample, kernels=kernels)


def _packed(sample: Sample) -> Sample:
    return msgspec.structs.replace(sample, kernels=to_stored(sample.kernels))
