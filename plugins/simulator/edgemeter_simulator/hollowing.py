"""Taking the vector multiply-adds out of a library. QEMU spends most of its time on them, and only their count matters.

Each becomes `movz xzr, #index`, which does nothing. The index is the instruction's place in a table, from which
it is put back before its block is priced. A hollowed runtime computes nonsense, at the same addresses.
"""

import io
from collections.abc import Iterable, Sequence

import numpy as np
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

_HOLLOWED = {  # each encoding's mask and value
    "fmla and fmls": (0xBF20FC00, 0x0E20CC00),
    "fmla and fmls in float16": (0xBF60FC00, 0x0E400C00),
    "fmla and fmls by element": (0xBF00B400, 0x0F001000),
    "sdot and udot": (0x9F20FC00, 0x0E009400),
    "sdot and udot by element": (0x9F00F400, 0x0F00E000),
    "smlal and umlal": (0x9F20FC00, 0x0E208000),
    "smlal and umlal by element": (0x9F00F400, 0x0F002000),
    "smull and umull": (0x9F20FC00, 0x0E20C000),
    "sadalp and uadalp": (0x9F3FFC00, 0x0E206800),
}
_NO_OP_MASK, _NO_OP = 0xFF80001F, 0xD280001F
_INDEX_SHIFT, _INDEX_BITS = 5, 18


def hollow(library: bytes, table: dict[int, int]) -> bytes:
    """`table` gains the index of each instruction that it lacks."""
    hollowed = bytearray(library)
    for section in ELFFile(io.BytesIO(library)).iter_sections():
        if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR:
            words = np.frombuffer(hollowed, "<u4", section["sh_size"] // 4, section["sh_offset"])
            found = np.any([words & mask == value for mask, value in _HOLLOWED.values()], axis=0)
            indices = [table.setdefault(word, len(table)) for word in words[found].tolist()]
            words[found] = [_NO_OP | index << _INDEX_SHIFT for index in indices]
    if len(table) >> _INDEX_BITS:
        raise ValueError(f"{len(table)} different multiply-adds do not fit in {_INDEX_BITS} bits")
    return bytes(hollowed)


def restored(words: Iterable[int], originals: Sequence[int]) -> list[int]:
    return [originals[(word ^ _NO_OP) >> _INDEX_SHIFT] if word & _NO_OP_MASK == _NO_OP else word for word in words]
