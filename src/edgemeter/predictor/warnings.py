"""The warnings that say why a prediction is less sure than usual."""

from collections.abc import Collection, Container, Iterator

import numpy as np

from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import Estimate
from edgemeter.predictor.kernel_table import KernelTable
from edgemeter.records.errors import some

_WORTH_A_WARNING = 0.02  # share of the total
_USUAL_NAMES = {"qdq": "int8", "int4_float": "int4"}
_CONVOLUTIONS = ("conv/", "depthwise_conv/", "conv_transpose/")


def kernel_warnings(found: Estimate, table: KernelTable, cost_models: CostModels) -> Iterator[str]:
    if (share := found.outside_ms / (found.total_ms or 1)) >= _WORTH_A_WARNING:
        worst = table.kernels[int((found.outside * found.kernel_ms).argmax())].node
        yield (
            f"{share:.0%} of the time is in layers of sizes that the predictor never timed, such as {worst.name} "
            f"({worst.source_op}), so the interval is wider"
        )
    if (share := found.fallback_ms / (found.total_ms or 1)) >= _WORTH_A_WARNING:
        number = found.keys[int(np.argmax(cost_models.falls_back[found.keys] * found.kernel_ms))]
        own, used = (cost_models.keys[each].split("/") for each in (number, cost_models.rows[number]))
        if own[0] == used[0] and own[1] != used[1]:
            how = f"{_in_words(own)}; their time is taken from its data for {_in_words(used)}"
        elif own[0] != used[0]:
            how = f"{own[0]}; its time is taken from that of {used[0]}"
        else:
            how = f"this form of {own[0]}; its time is estimated from its operation count"
        yield f"{share:.0%} of the time is a rough estimate: the predictor has no timings of {how}"


def _in_words(key: list[str]) -> str:
    """A kernel's key is its op, its precision and its variant."""
    return f"{_USUAL_NAMES.get(key[1], key[1])} {key[0]} layers"


def unlike_trained(keys: Collection[str], trained: Collection[str]) -> str | None:
    """How a model with these kernel keys differs from the networks that had the `trained` ones, if it does."""

    def precisions(of: Collection[str]) -> set[str]:
        return {key.split("/")[1] for key in of if key.startswith((*_CONVOLUTIONS, "dense/"))}

    if others := sorted(precisions(keys) - precisions(trained) - {"float32"}):
        return f"computes in {some([_USUAL_NAMES.get(each, each) for each in others])}"
    is_known = any(key.startswith("matmul/") for key in trained) or any(key.startswith(_CONVOLUTIONS) for key in keys)
    return None if is_known else "is no CNN"


def fallback_warning(found: Estimate, table: KernelTable, unseen: Container[int]) -> str | None:
    """An op that an NPU lacks splits the model, however little work it does."""
    ops = list(dict.fromkeys(op for op, key in zip(table.ops, found.keys, strict=True) if key in unseen))
    cause = f"{some(ops, 3)} was in none of the models that were timed on this NPU, and may fall back to the CPU"
    return f"{cause}, so the interval is wider" if ops else None


def unseen_ops(found: Estimate, table: KernelTable, unseen: Container[int]) -> str | None:
    """`unseen` are the keys whose op the predictor was not trained on."""
    costs = [(ms, op) for ms, op, key in zip(found.kernel_ms, table.ops, found.keys, strict=True) if key in unseen]
    matters = sum(ms for ms, _ in costs) >= _WORTH_A_WARNING * found.total_ms
    ops = list(dict.fromkeys([*table.unsupported, *(op for _, op in sorted(costs, reverse=True) if matters)]))
    return f"has other ops ({some(ops, 3)})" if ops else None
