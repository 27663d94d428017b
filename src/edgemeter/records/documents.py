"""JSON documents: other programs', and the versioned ones that edgemeter stores."""

import json
import math
from typing import Any, TypeVar

import msgspec

from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import StrPath

T = TypeVar("T")


def _finite(number: str) -> float:
    """Python would read `1e999` as infinity."""
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number} is not a finite number")
    return value


def finite_decoder(**options: Any) -> json.JSONDecoder:
    """For JSON that stands among other text. A number that is not finite raises ValueError."""
    return json.JSONDecoder(parse_float=_finite, parse_constant=_finite, **options)


def decode_json(text: str | bytes, shape: Any = Any) -> Any:
    """Python writes NaN and Infinity, which are not JSON. They are read as null. Raises msgspec.DecodeError."""
    try:
        document = json.loads(text, parse_float=_finite, parse_constant=lambda _: None)
    except RecursionError:
        raise msgspec.DecodeError("nested too deeply") from None
    except ValueError as error:
        raise msgspec.DecodeError(str(error)) from error
    return msgspec.convert(document, shape)


def from_text(kind: type[T], text: Any) -> T:
    """For msgspec, which makes no subclass of `str` by itself."""
    return kind(text)  # type: ignore[call-arg]


def as_plain(value: Any) -> Any:
    """For msgspec: a subclass of `str` becomes text, and a sequence that is made on demand a tuple."""
    return str(value) if isinstance(value, str) else tuple(value)


def to_builtins(record: Any) -> Any:
    return msgspec.to_builtins(record, enc_hook=as_plain)


def encode_json(record: Any, *, compact: bool = True) -> str:
    """In ASCII, which every console takes, and with null for NaN and Infinity."""
    separators = (",", ":") if compact else None
    text = json.dumps(to_builtins(record), separators=separators)
    return json.dumps(decode_json(text), separators=separators) if "NaN" in text or "Infinity" in text else text


class _Stamp(msgspec.Struct):
    format: str = ""
    version: int = 0


def decode_stored(path: StrPath, text: str | bytes, kind: str, version: int, shape: type[T], fix: str) -> T:
    """Decode one JSON document of ours, after checking that it is a `kind` that this release reads."""
    expected = f"edgemeter.{kind}"
    try:
        document = decode_json(text)
        stamp = msgspec.convert(document, _Stamp)
    except msgspec.DecodeError:
        is_ours = expected in str(text[:200])
        cause = f"the {kind} is cut short or damaged" if is_ours else f"not an edgemeter {kind}"
        raise EdgemeterError(path, cause, fix) from None
    if stamp.format != expected:
        raise EdgemeterError(path, f"not an edgemeter {kind}", fix)
    if stamp.version > version:
        cause = f"{kind} format {stamp.version} is newer than this release reads ({version})"
        raise EdgemeterError(path, cause, "Upgrade edgemeter")
    try:
        return msgspec.convert(document, shape, dec_hook=from_text)
    except (msgspec.DecodeError, ValueError) as error:
        raise EdgemeterError(path, f"the {kind} is damaged ({brief(error)})", fix) from error
