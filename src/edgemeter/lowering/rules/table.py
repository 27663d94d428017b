"""Every rule, and applying those that a runtime follows."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode, Rules
from edgemeter.lowering.matching import Either, Operand, Pat, matches
from edgemeter.lowering.rules import chains, converters, pairs, qdq, switches
from edgemeter.lowering.rules.rule import Rule, Stage

RULES = {rule.name: rule for module in (qdq, chains, converters, pairs, switches) for rule in module.RULES}

# By the op that a pattern ends in, then by an op that must feed it, or by None.
Index = dict[str, dict[str | None, list[tuple[Rule, Pat]]]]


def unknown_rules(names: Iterable[str]) -> list[str]:
    """`block:N` is the one rule with a number in its name."""
    return [name for name in names if name not in RULES and not re.fullmatch("block:[1-9][0-9]{0,2}", name)]


@lru_cache(256)
def index_of(names: Rules, stage: Stage) -> Index:
    index: Index = {}
    for rule in (rule for rule in RULES.values() if rule.stage == stage and rule.name in names):
        for pattern in rule.patterns:
            needed = (set(_feeders(operand)) for operand in pattern.operands)
            for feeder in next((ops for ops in needed if None not in ops), {None}):
                for op in pattern.ops:
                    index.setdefault(op, {}).setdefault(feeder, []).append((rule, pattern))
    return index


def _feeders(operand: Operand) -> Iterator[str | None]:
    if isinstance(operand, Either):
        yield from (op for choice in operand.choices for op in _feeders(choice))
    else:
        yield from operand.ops if isinstance(operand, Pat) else (None,)


def apply(graph: KernelGraph, index: Index, root: KernelNode) -> None:
    """Tries each pattern that can end at `root`, for as long as that is a kernel."""
    candidates, feeders = index[root.op], []
    for tensor in root.inputs:
        producer = graph.producer.get(tensor)
        if producer and producer.op in candidates and producer.op not in feeders:
            feeders.append(producer.op)
    for feeder in (*feeders, None) if None in candidates else feeders:
        for rule, pattern in candidates[feeder]:
            for match in matches(graph, pattern, root):
                if rule.rewrite and (rule.when is None or rule.when(match)):
                    rule.rewrite(match)
                    if root.dead:
                        return
                    break


def apply_all(graph: KernelGraph, stage: Stage, roots: Iterable[KernelNode]) -> None:
    if index := index_of(graph.rules, stage):
        for root in roots:
            if root.op in index and not root.dead:
                apply(graph, index, root)
