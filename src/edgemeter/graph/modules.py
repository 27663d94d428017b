"""The paths of a user's modules or layers, such as `layer1.0.conv1`, and how exporters spell them in names."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

_CLASS = re.compile(r"[\w.]+\._*[A-Za-z][A-Za-z0-9]*(?:_(\w*))?")  # as litert-torch has it: package.Class_attribute
_INSIDE_A_LAYER = ("batchnorm", "moments", "Tensordot", "einsum")  # scopes of TensorFlow's own functions
_HAS_WEIGHTS = re.compile(r"/(convolution|Conv[23]D|depthwise|MatMul)[0-9_]*$")
_NUMBERED = re.compile(r"[0-9][a-z]?(?=_(?:[0-9]+_)?[A-Za-z])|(?=\.)|$")  # where the name of a part can end


@lru_cache(1 << 12)
def module_in(name: str) -> str:
    """Exporters put it before the op's own name, as in `/layer1/layer1.0/conv1/Conv` or `block_1/conv/Conv2D`."""
    if ";" in name and "." in name and (classes := _of_classes(name)) is not None:
        return classes
    path: list[str] = []
    fused = name.split(";")
    own = next((each for each in reversed(fused) if _HAS_WEIGHTS.search(each)), fused[0])
    for part in (each for each in own.split("/")[:-1] if each and "PartitionedCall" not in each):
        if path and part.startswith(f"{path[-1]}."):  # PyTorch repeats a container's name before an index
            path.pop()
        path.append(part)
    return ".".join(path[:-1] if path and path[-1] in _INSIDE_A_LAYER else path)


def _of_classes(name: str) -> str | None:
    """Of the ops that were fused into one, the last is the one with the weights."""
    last = next((part for part in reversed(name.split(";")) if "." in part), "")
    found = [_CLASS.fullmatch(part) for part in last.split("/")]
    return ".".join(each[1] for each in found[1:] if each and each[1]) if all(found) else None


@lru_cache(1 << 12)
def ancestry(module: str) -> tuple[str, ...]:
    """The modules that hold it, outermost first, and then itself. `block_1_expand` counts as part of `block_1`."""
    return tuple(dict.fromkeys(module[: found.end()] for found in _NUMBERED.finditer(module))) if module else ()


def block_of(modules: Sequence[str]) -> str | None:
    """The innermost numbered module that holds most of them."""
    holders = Counter(each for module in modules for each in ancestry(module)[:-1])
    numbered = (each for each, count in holders.items() if 2 * count > len(modules) and re.search("[0-9][a-z]?$", each))
    return max(numbered, key=len, default=None)
