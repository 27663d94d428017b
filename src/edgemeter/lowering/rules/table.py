"""Every rule, and applying those that a runtime follows."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode, Rules
from edgemeter.lowering.matching import Either, Operand, Pat, find
from edgemeter.lowering.rules import chains, converters, pairs, qdq, switches, transformers
from edgemeter.lowering.rules.rule import Rule, Stage

_MODULES = (qdq, chains, converters, pairs, transformers, switches)
RULES = {rule.name: rule for module in _MODULES for rule in module.RULES}

_OPEN_NAMES = rf"block:[1-9][0-9]{{0,2}}|host:({'|'.join(Op)})/\w+"

# By the op that a pattern ends in, then by an op that must feed it, or by None.
Index = dict[Op, dict[Op | None, list[tuple[Rule, Pat]]]]


def unknown_rules(names: Iterable[str]) -> list[str]:
    """Two kinds are no rows of the table: `block:N`, and `host:OP/PRECISION`."""
    return [name for name in names if name not in RULES and not re.fullmatch(_OPEN_NAMES, name)]


@lru_cache(256)
def with_converter(names: Rules, converter: Rules) -> Rules:
    """Cached, so that the result is one object and its hash is worked out once."""
    return names | converter


def apply(graph: KernelGraph, stage: Stage, roots: Iterable[KernelNode]) -> None:
    """Tries each of the stage's patterns that can end at a root, for as long as that is a kernel."""
    # The layout pass makes new ops in the middle of the last stage.
    index, producer = _index(graph.rules, stage, None if stage == "epilogue" else graph.ops), graph.producer
    for root in roots if index or stage == "epilogue" else ():
        if root.op not in index or root.dead:
            continue
        by_feeder, tried = index[root.op], None
        candidates = by_feeder.get(None) or []
        for tensor in root.inputs:
            if tensor in producer and (feeder := producer[tensor].op) in by_feeder and feeder is not tried:
                candidates, tried = candidates + by_feeder[feeder] if candidates else by_feeder[feeder], feeder
        for rule, pattern in candidates:
            if (match := find(graph, pattern, root, rule.when)) and rule.rewrite:
                rule.rewrite(match)
                if root.dead:
                    break


@lru_cache(1024)
def _index(names: Rules, stage: Stage, present: frozenset[Op] | None) -> Index:
    """Without the patterns that need an op which is not `present`."""
    index: Index = {}
    for rule in (rule for rule in RULES.values() if rule.stage == stage and rule.name in names):
        for pattern in (each for each in rule.patterns if present is None or _can_match(each, present)):
            needed = (set(_feeders(operand)) for operand in pattern.operands)
            for feeder in next((ops for ops in needed if None not in ops), {None}):
                for op in pattern.ops:
                    index.setdefault(op, {}).setdefault(feeder, []).append((rule, pattern))
    return index


def _can_match(operand: Operand, present: frozenset[Op]) -> bool:
    if isinstance(operand, Pat):
        return not present.isdisjoint(operand.ops) and all(_can_match(each, present) for each in operand.operands)
    return not isinstance(operand, Either) or any(_can_match(choice, present) for choice in operand.choices)


def _feeders(operand: Operand) -> Iterator[Op | None]:
    if isinstance(operand, Either):
        yield from (op for choice in operand.choices for op in _feeders(choice))
    else:
        yield from operand.ops if isinstance(operand, Pat) else (None,)
