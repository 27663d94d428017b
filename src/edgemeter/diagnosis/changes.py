"""What differs between the kernels of two models. They are paired by structure, since exporters number their names."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from edgemeter.graph.modules import ancestry
from edgemeter.predictor.prediction import KernelCost
from edgemeter.records.results.comparison import Change

_MAX_CELLS = 1 << 25  # past that, what lies between the equal ends is paired in its order
_MOST = 0.8  # of a change's time, that the module which it is named for holds
_SLOWER = 1.25  # from which a kernel of the same sizes is another kernel, as in another type


class Match(NamedTuple):
    base: KernelCost | None
    new: KernelCost | None

    @property
    def kernel(self) -> KernelCost:
        return next(each for each in (self.new, self.base) if each)

    @property
    def gap_ms(self) -> float:
        return (self.new.latency_ms if self.new else 0.0) - (self.base.latency_ms if self.base else 0.0)

    def differs(self, floor_ms: float) -> bool:
        if not (self.base and self.new) or _form(self.base) != _form(self.new):
            return True
        low, high = sorted((self.base.latency_ms, self.new.latency_ms))
        return high > _SLOWER * low + floor_ms


def _form(kernel: KernelCost) -> tuple[object, ...]:
    return kernel.op, kernel.shape, kernel.macs, kernel.kind, kernel.window


def _is_same(a: KernelCost, b: KernelCost) -> bool:
    return a.module == b.module and _form(a) == _form(b)


def paired(base: Sequence[KernelCost], new: Sequence[KernelCost]) -> list[Match]:
    """In running order."""
    most = min(len(base), len(new))
    head = next((i for i in range(most) if not _is_same(base[i], new[i])), most)
    tail = next((i for i in range(most - head) if not _is_same(base[~i], new[~i])), most - head)
    ends = [list(map(Match, *sides)) for sides in ((base[:head], new[:head]), (base[::-1][:tail], new[::-1][:tail]))]
    return [*ends[0], *_aligned(base[head : len(base) - tail], new[head : len(new) - tail]), *ends[1][::-1]]


def _aligned(base: Sequence[KernelCost], new: Sequence[KernelCost]) -> Iterator[Match]:
    """The best alignment. A pair has one op, and counts for more if its sizes or its modules are equal too."""
    numbers: defaultdict[object, int] = defaultdict(lambda: len(numbers))
    own, other = (
        np.array([[numbers[each.op], numbers[_form(each)], numbers[each.module, 0]] for each in side]).reshape(-1, 3)
        for side in (base, new)
    )

    def scores(i: int) -> np.ndarray:
        is_equal = other == own[i]
        return np.where(is_equal[:, 0], is_equal @ (1, 6, 3), -1)

    is_small = len(base) * len(new) <= _MAX_CELLS
    best = np.zeros((len(base) + 1, len(new) + 1) if is_small else (0, 0), np.int32)  # from these two kernels on
    for i in reversed(range(len(base) * is_small)):
        best[i, :-1] = np.maximum.accumulate(np.maximum(best[i + 1, :-1], best[i + 1, 1:] + scores(i))[::-1])[::-1]
    i = j = 0
    while i < len(base) and j < len(new):
        if not is_small or best[i, j] == best[i + 1, j + 1] + scores(i)[j]:
            takes = True, True
        else:
            takes = (True, False) if best[i, j] == best[i + 1, j] else (False, True)
        yield Match(base[i] if takes[0] else None, new[j] if takes[1] else None)
        i, j = i + takes[0], j + takes[1]
    yield from (*(Match(each, None) for each in base[i:]), *(Match(None, each) for each in new[j:]))


def changes_in(matches: Sequence[Match], floor_ms: float = 0.0) -> list[Change]:
    """The largest first. Two times of one kernel are the same unless they are over `floor_ms` apart."""
    by_name: dict[str, list[Match]] = {}
    paths = [set(ancestry(match.kernel.module)) for match in matches if match.kernel.module and match.kernel.macs]
    everywhere = set.intersection(*paths) if len(paths) > 1 else set()  # such as the name of the model
    for run in _runs(matches, floor_ms):
        for name, own in _named(run, 0, everywhere):
            by_name.setdefault(name, []).extend(own)
    found = [_change(name, own) for name, own in by_name.items()]
    return sorted(found, key=lambda each: -abs(each.new_ms - each.base_ms))


def _runs(matches: Sequence[Match], floor_ms: float) -> list[list[Match]]:
    """Of changed kernels. One that is unchanged and has no weights, such as a sum, does not end a run."""
    runs: list[list[Match]] = [[]]
    for match in matches:
        if match.differs(floor_ms):
            runs[-1].append(match)
        elif match.kernel.macs != 0 and runs[-1]:
            runs.append([])
    return list(filter(None, runs))


def _named(run: list[Match], depth: int, everywhere: set[str]) -> Iterator[tuple[str, list[Match]]]:
    """Under the innermost module that holds most of it. A run with none is split among the modules that it spans."""
    held: defaultdict[str, float] = defaultdict(float)
    for match in run:
        for module in ancestry(match.kernel.module):
            held[module] += abs(match.gap_ms)
    total = sum(abs(each.gap_ms) for each in run if each.kernel.module)
    layers = Counter(module for each in run if each.kernel.macs for module in ancestry(each.kernel.module))
    count = sum(bool(each.kernel.macs and each.kernel.module) for each in run)
    holders = (each for each, ms in held.items() if ms >= _MOST * total and layers[each] > count / 2 - (not count))
    name = max(holders, key=len, default="")
    is_whole = all(each.base is None for each in run) or all(each.new is None for each in run)
    if held and not is_whole and not depth and (name in everywhere or not name[-1:].isdigit()):
        level = len(ancestry(name)) + 1
        for _, part in groupby(run, lambda each: ancestry(each.kernel.module)[:level]):
            yield from _named(list(part), 1, everywhere)
        return
    first, last = (each.kernel.module or each.kernel.name for each in (run[0], run[-1]))
    yield name or (first if first == last else f"{first} to {last}"), run


def _change(name: str, matches: list[Match]) -> Change:
    base, new = ([kernel.latency_ms for kernel in side if kernel] for side in zip(*matches, strict=True))
    largest = max(matches, key=lambda each: abs(each.gap_ms)).kernel
    return Change(
        name=name,
        op=largest.op,
        kind="added" if not base else "changed" if new else "removed",
        base_ms=float(sum(base)),
        new_ms=float(sum(new)),
        kernels=len(matches),
        shape=largest.shape,
    )
