"""LiteRT-LM's bundles, which hold a language model's TFLite files beside its tokenizer."""

import mmap
import struct
from collections.abc import Iterator

from edgemeter.formats.tflite.flatbuffer import Table, root
from edgemeter.graph.model import DamagedModel
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import open_input

MAGIC = b"LITERTLM"
_HEADER_END_AT, _HEADER_AT = 24, 32
_MOST_HEADER_BYTES = 1 << 20
_TFLITE = 3  # among the types of section


def is_bundle(path: str) -> bool:
    with open_input(path) as file:
        return bool(file.read(len(MAGIC)) == MAGIC)


def sections(path: str) -> dict[str, tuple[int, int]]:
    """Where each TFLite model starts and ends, by its role, as in `TF_LITE_PREFILL_DECODE`."""
    with open_input(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            (end,) = struct.unpack_from("<Q", data, _HEADER_END_AT)
            listed = root(data[_HEADER_AT : min(end, _MOST_HEADER_BYTES)]).table(1)
            found = dict(_models(listed)) if listed else {}
            if not all(start < end <= len(data) for start, end in found.values()):
                raise ValueError("a section lies outside the file")
        except (struct.error, ValueError, DamagedModel) as error:
            raise EdgemeterError(path, "the LiteRT-LM bundle is cut short or damaged", "Download it again") from error
    return found


def _models(listed: Table) -> Iterator[tuple[str, tuple[int, int]]]:
    for section in listed.each_table(0):
        if section.scalar(3, "B") == _TFLITE:
            values = (pair.table(2) for pair in section.each_table(0) if pair.text(0) == "model_type")
            role = next((value.text(0) for value in values if value), "tf_lite_prefill_decode")
            yield role.upper(), (section.scalar(1, "Q"), section.scalar(2, "Q"))
