"""What a pipeline needs to know of an AArch64 instruction: its kind, its width and its registers."""

import re
from functools import cache
from typing import NamedTuple

import capstone

_DISASSEMBLER = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
_REGISTER = re.compile(r"\b([xwvqdshb])([0-9]{1,2})\b(?:\.([0-9]*)([bhsd]))?")
_BYTES = {"b": 1, "h": 2, "s": 4, "w": 4, "d": 8, "x": 8, "q": 16}
_FLAGS = "flags"

# Patterns of mnemonics. The first that fits decides, and the last is for all the rest.
_VECTOR_KINDS = {
    "fma": "fml[as]l?2?|fn?m(add|sub)|frecps|frsqrts",
    "dot": "[su]+dot",
    "widening_mla": "([su]|sqd)ml[as]l2?",
    "widening_mul": "([su]|sqd)mull2?",
    "vector_mul": "mul|ml[as]|sqr?dmulh|sqrdml[as]h",
    "pairwise_accumulate": "[su]adalp|[su]r?sra|[su]abal?2?",
    "fdiv": "fdiv|fsqrt",
    "convert": "fcvt.*|[su]cvtf|frint.*|frecpe|frsqrte",
    "across": "(f?(max|min)(nm)?|[su](max|min)|add|[su]addl)v",
    "shift": "[su]?q?r?sh[lr]u?[nl]?2?|s[lr]i|[su]qxtu?n2?|[su]xtl2?",
    "fmul": "fn?mulx?",
    "fadd": "f(add|sub|abd)p?",
    "vector": ".*",
}
_SCALAR_KINDS = {
    "branch": r"b|b\..*|blr?|br|ret|[ct]bn?z",
    "mul": "[su]?m(ul|add|sub|neg)[lh]?",
    "div": "[su]div",
    "alu": ".*",
}
_ACCUMULATING = frozenset(("fma", "dot", "widening_mla", "pairwise_accumulate"))
_READS_RESULT = re.compile(r"bsl|bi[tf]|ml[as]|sqrdml[as]h|s[lr]i|tbx|movk|bfi|bfxil|.*(xtu?|shru?|cvt)n2")
_ONLY_COMPARES = re.compile(r"f?c?cmp[e]?|c?cmn|tst")
_READS_FLAGS = re.compile(r"b\..*|f?csel|csetm?|cs?(inc|inv|neg)|f?ccm[pn]e?|adcs?|sbcs?")
_SETS_FLAGS = re.compile(r"(add|sub|and|bic|neg|adc|sbc)s")


class Instruction(NamedTuple):
    text: str
    kind: str
    size: int = 0  # bytes that it loads or stores, or of its widest vector
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    accumulator: str | None = None  # which it needs later than its other operands
    stepped: str | None = None  # the address register that a load or a store moves on
    jump: int | None = None  # in instructions, where a branch names its target


@cache
def decoded(word: int) -> Instruction:
    *_, mnemonic, operands = next(_DISASSEMBLER.disasm_lite(word.to_bytes(4, "little"), 0), ("unknown", ""))
    text = f"{mnemonic} {operands}".strip()
    if mnemonic.startswith(("ld", "st", "prf")):
        return _access(text, mnemonic, operands)
    found = _REGISTER.findall(operands)
    registers = tuple(_name(*each[:2]) for each in found)
    if any(name.startswith("v") for name in registers):
        size = max(_size(*each) for each in found if each[0] not in "xw")
        kind = _vector_kind(mnemonic, registers)
    else:
        size, kind = 0, _kind(_SCALAR_KINDS, mnemonic)
    flags = (_FLAGS,) if _READS_FLAGS.fullmatch(mnemonic) else ()
    if kind == "branch":
        target = re.search(r"#(0x[0-9a-f]+|[0-9]+)$", operands)
        jump = int.from_bytes(int(target[1], 0).to_bytes(8), signed=True) // 4 if target else None
        return Instruction(text, kind, reads=registers + flags, jump=jump)
    if _ONLY_COMPARES.fullmatch(mnemonic):
        return Instruction(text, kind, size, registers + flags, (_FLAGS,))
    has_result = bool(_REGISTER.match(operands))
    result, sources = (registers[:1], registers[1:]) if has_result else ((), registers)
    writes = result + ((_FLAGS,) if _SETS_FLAGS.fullmatch(mnemonic) else ())
    if kind in _ACCUMULATING and not mnemonic.startswith("fr"):
        if len(sources) == 3:  # a scalar's addend comes last
            return Instruction(text, kind, size, sources[:2], writes, sources[2])
        return Instruction(text, kind, size, sources, writes, result[0])
    is_one_lane = "]" in operands.partition(",")[0]
    kept = result if is_one_lane or _READS_RESULT.fullmatch(mnemonic) else ()
    return Instruction(text, kind, 8 if is_one_lane else size, sources + kept + flags, writes)


def _name(letter: str, number: str) -> str:
    return f"x{number}" if letter in "xw" else f"v{number}"


def _size(letter: str, _: str, lanes: str, lane: str) -> int:
    return int(lanes or 1) * _BYTES[lane or letter]


def _kind(patterns: dict[str, str], mnemonic: str) -> str:
    return next(kind for kind, pattern in patterns.items() if re.fullmatch(pattern, mnemonic))


def _vector_kind(mnemonic: str, registers: tuple[str, ...]) -> str:
    if registers[0].startswith("x"):
        return "to_scalar"
    return "from_scalar" if registers[-1].startswith("x") else _kind(_VECTOR_KINDS, mnemonic)


def _access(text: str, mnemonic: str, operands: str) -> Instruction:
    listed, _, address = re.sub(r"\}\[[0-9]+\]", "} lane", operands).partition("[")
    found = _REGISTER.findall(listed)
    data = tuple(_name(*each[:2]) for each in found)
    pointers = tuple(_name(*each[:2]) for each in _REGISTER.findall(address))
    if mnemonic.startswith("prf"):
        return Instruction(text, "prefetch", reads=pointers)
    is_stepped = not address.endswith("]") and address.startswith("x")
    is_replicated = bool(re.fullmatch("ld[1-4]r", mnemonic))
    size = sum(_BYTES[each[3]] if is_replicated else _size(*each) for each in found) or 8
    stepped = pointers[0] if is_stepped else None
    is_vector = any(name.startswith("v") for name in data)
    if mnemonic.startswith("st"):
        return Instruction(text, "vector_store" if is_vector else "store", size, pointers + data, stepped=stepped)
    if "lane" in listed:
        return Instruction(text, "shuffling_load", size, pointers + data, data, stepped=stepped)
    kind = "shuffling_load" if re.match("ld[2-4]", mnemonic) else "vector_load" if is_vector else "load"
    return Instruction(text, kind, size, pointers, data, stepped=stepped)
