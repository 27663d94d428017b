"""What differs between two messages. It agrees with TensorFlow's `graph_defs_equal` on whether anything does."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from edgemeter.prepare.tf.edges import tensorflow
from edgemeter.records.errors import brief

# Lists whose order means nothing, and what names an entry.
_SETS: dict[str, Callable[[Any], str]] = {
    "node": lambda each: each.name,
    "node_def": lambda each: each.name,
    "function": lambda each: each.signature.name,
    "gradient": lambda each: each.function_name,
    "items": lambda each: each.name,
    "grad_target_pairs": lambda each: each.key,
}
_SHOWN = 8  # elements of a list


def differences(a: Any, b: Any, nan_equal: bool, path: str = "") -> Iterator[str]:
    """A line for each: `-` for what only `a` has, `+` for what only `b` has, and `~` for a change."""
    if a.DESCRIPTOR.name == "TensorProto" and (changed := _changed_values(a, b)):
        yield f"~ {path.strip()}: {changed}"
        return
    fields = {field.name: field for message in (a, b) for field, _ in message.ListFields()}
    for name, field in fields.items():
        here, old, new = f"{path} {name}".strip(), getattr(a, name), getattr(b, name)
        if hasattr(old, "keys"):
            yield from _keyed(dict(old), dict(new), nan_equal, here)
        elif name in _SETS and field.message_type and hasattr(old, "add"):
            yield from _keyed(_named(old, _SETS[name]), _named(new, _SETS[name]), nan_equal, here)
        elif hasattr(old, "add"):
            yield from _keyed(dict(enumerate(old)), dict(enumerate(new)), nan_equal, here)
        elif field.has_presence and a.HasField(name) != b.HasField(name):
            yield f"- {here}: {_shown(old)}" if a.HasField(name) else f"+ {here}: {_shown(new)}"
        elif field.message_type:
            yield from differences(old, new, nan_equal, here)
        elif not _same(old, new, nan_equal):
            names = {value.number: value.name for value in field.enum_type.values} if field.enum_type else None
            yield f"~ {here}: {_shown(old, names)} -> {_shown(new, names)}"


def _named(entries: Any, name_of: Callable[[Any], str]) -> dict[Any, Any]:
    """Entries of one name are told apart by their place in a sorted order."""
    groups: dict[str, list[Any]] = {}
    for entry in entries:
        groups.setdefault(name_of(entry), []).append(entry)
    return {
        f"{name} ({index + 1})" if index else name: entry
        for name, group in groups.items()
        for index, entry in enumerate(sorted(group, key=_bytes) if len(group) > 1 else group)
    }


def _bytes(message: Any) -> bytes:
    return bytes(message.SerializeToString(deterministic=True))


def _keyed(old: dict[Any, Any], new: dict[Any, Any], nan_equal: bool, path: str) -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        if key not in old or key not in new:
            yield f"- {path} {key}: {_shown(old[key])}" if key in old else f"+ {path} {key}: {_shown(new[key])}"
        elif not hasattr(old[key], "DESCRIPTOR"):
            if old[key] != new[key]:
                yield f"~ {path} {key}: {_shown(old[key])} -> {_shown(new[key])}"
        elif (data := _bytes(old[key])) != _bytes(new[key]) or (not nan_equal and (b"\x7f" in data or b"\xff" in data)):
            yield from differences(old[key], new[key], nan_equal, f"{path} {key}")  # every NaN holds one of those bytes


def _same(old: Any, new: Any, nan_equal: bool) -> bool:
    if hasattr(old, "append"):
        return len(old) == len(new) and all(_same(a, b, nan_equal) for a, b in zip(old, new, strict=True))
    return bool(old == new) or (nan_equal and isinstance(old, float) and math.isnan(old) and math.isnan(new))


def _changed_values(a: Any, b: Any) -> str | None:
    """A summary, where two packed tensors of one type and shape hold other numbers."""
    if a.tensor_content == b.tensor_content or a.dtype != b.dtype or a.tensor_shape != b.tensor_shape:
        return None
    try:
        if not (a.tensor_content and b.tensor_content):
            return None
        with np.errstate(all="ignore"):
            old, new = (tensorflow().make_ndarray(each).astype(np.float64) for each in (a, b))
            return f"{np.sum(old != new):,} of {old.size:,} values differ, by up to {np.max(np.abs(old - new)):.3g}"
    except (ValueError, TypeError, KeyError):
        return None


def _shown(value: Any, names: dict[int, str] | None = None) -> str:
    if hasattr(value, "DESCRIPTOR"):
        from google.protobuf import text_format

        large = f"{value.ByteSize():,} bytes" if value.ByteSize() > 2000 else ""
        return (
            brief(getattr(value, "op", "") or large or text_format.MessageToString(value, as_one_line=True), 100)
            or "{}"
        )
    if hasattr(value, "append"):
        return f"[{', '.join(_shown(each, names) for each in value[:_SHOWN])}{', ...' if len(value) > _SHOWN else ''}]"
    if isinstance(value, float):
        return str(np.float32(value)) if abs(value) < 1e38 and float(np.float32(value)) == value else repr(value)
    return (
        names.get(value, str(value)) if names else brief(repr(value[:200] if isinstance(value, bytes) else value), 100)
    )
