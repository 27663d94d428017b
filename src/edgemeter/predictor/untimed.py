"""The doubts that have a bound: time in kernels of a kind, or in a model of a sort, that the predictor never timed."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from edgemeter.formats.catalog import is_for_language
from edgemeter.graph.ops import WEIGHTED_FAMILIES, Op, ops_named
from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.bounds import bounds, case_of, ratios
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import Times
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.kernel_table import KernelTable
from edgemeter.records.doubts import Code, Doubt
from edgemeter.records.errors import some
from edgemeter.records.setup import Setup

_EIGHT_BITS = frozenset(("int8", "uint8", "qdq"))
_NO_ARITHMETIC = frozenset(("int32", "int64", "bool", "string", "any"))  # types of indices and masks
_USUAL_NAMES = {"qdq": "int8", "int4_float": "int4", "dynamic": "dynamically quantized", "float32": "float"}
# Every quantized model has the first two at its ends, and the others move no data.
_STAY_ON_AN_NPU = ops_named("quantize dequantize reshape identity shape run transfer")
_LOST_IN_NOISE, _NOTABLE_SHARE, _MAIN_SHARE = 0.005, 0.02, 0.25  # of the time


class Cause(NamedTuple):
    """Why a kind of kernel is in doubt, and the least and the most that its estimate may have to be multiplied by."""

    code: Code
    subject: str
    words: str
    least: float
    most: float


class Untimed:
    def __init__(self, stored: PredictorFile, cost_models: CostModels) -> None:
        self._setup = stored.setup
        self._cost_models = cost_models
        timed = [key for key, model in stored.kinds.items() if model.samples]
        self._ops = {key.op for key in timed}
        self._precisions = {key.precision for key in timed if key.op.family in WEIGHTED_FAMILIES}
        self._is_for_language = is_for_language(stored.model_format)
        self._may_split = stored.setup.delegate == "npu" and not self._is_for_language
        self._knows_only_cnns = bool(stored.scope) and Op.MATMUL not in self._ops
        self._scope = stored.scope
        self._caveat = stored.caveat
        self._cause = cache(self._cause_of)

    def doubts(self, found: Times, table: KernelTable) -> Iterator[Doubt]:
        times = self._times_by_cause(found) if found.fallback_ms else {}
        if self._knows_only_cnns and not found.has_convolution:
            words = f"a model that is no CNN, and the predictor was fitted to {self._scope}"
            cause = Cause("unlike_training", "", words, *ratios("product", self._setup))
            times[cause] = found.total_ms - found.fallback_ms
        for cause, ms in times.items():
            if ms * cause.most < _LOST_IN_NOISE * found.total_ms:
                continue
            message = f"{_percent(ms / found.total_ms)} of the time is in {cause.words}"
            if self._is_for_language and cause.code == "untimed_precision" and ms >= _MAIN_SHARE * found.total_ms:
                # Each type of weights has kernels of its own, and the catalogue shows no worst case for them.
                yield Doubt(cause.code, f"{message}; measure the model", "unbounded", cause.subject, ms, ms, ms)
                continue
            message += f", and could be {cause.most:.3g} times as long; measure the model, or calibrate the predictor"
            yield Doubt(cause.code, message, "bounded", cause.subject, ms, ms * cause.least, ms * cause.most)
        if self._may_split and found.fallback_ms:
            yield from self._split(found, table)
        if found.outside_ms >= _NOTABLE_SHARE * found.total_ms:
            yield from self._untimed_sizes(found, table)

    def _key(self, number: int) -> KernelKey:
        return self._cost_models.keys[number]

    def _times_by_cause(self, found: Times) -> dict[Cause, float]:
        times: dict[Cause, float] = defaultdict(float)
        for number, ms in found.fallback_ms_by_key.items():
            times[self._cause(number)] += ms
        return times

    def _cause_of(self, number: int) -> Cause:
        """For a key whose cost model is another's."""
        key = self._key(number)
        if (caveat := self._caveat) and key in caveat.kinds:
            return Cause("unstated_conditions", "", caveat.message, caveat.least, caveat.most)
        never = "which the predictor never timed"
        precision = _USUAL_NAMES.get(key.precision, key.precision)
        if key.precision not in self._precisions | _NO_ARITHMETIC and not self._is_beside_blocks(key):
            return Cause("untimed_precision", precision, f"{precision} layers, {never}", *self._precision_ratios(key))
        case = case_of(key, is_op_timed=key.op in self._ops)
        least, most = ratios(case, self._setup)
        if key.op not in self._ops:
            return Cause("untimed_op", key.op, f"{key.op} layers, {never}", least, most)
        form = " ".join(filter(None, (precision, key.variant.replace("_", " "))))
        return Cause("untimed_form", str(key), f"{key.op} layers of the form `{form}`, {never}", least, most)

    def _is_beside_blocks(self, key: KernelKey) -> bool:
        """Where only the weights are quantized, the layers between the products are in float."""
        has_float_data = not self._precisions <= _EIGHT_BITS | {"int16"}
        return key.precision == "float32" and key.op.family not in WEIGHTED_FAMILIES and has_float_data

    def _precision_ratios(self, key: KernelKey) -> tuple[float, float]:
        """The catalogue compares only 8 bits with float. Any other pair gets the worst that any runtime shows."""
        if key.precision in _EIGHT_BITS and "float32" in self._precisions:
            return ratios("int8", self._setup)
        if key.precision == "float32" and self._precisions & _EIGHT_BITS:
            least, most = ratios("int8", self._setup)
            return 1 / most, 1 / least
        return ratios("int8", Setup())

    def _split(self, found: Times, table: KernelTable) -> Iterator[Doubt]:
        """An op that an NPU lacks splits the model, however little work it does. Its own time has a doubt already."""
        staying = self._ops | _STAY_ON_AN_NPU
        split = bounds().split
        kernels = enumerate(zip(found.numbers.tolist(), found.kernel_ms, strict=True))
        leaving = [
            (table.listing.label(i)[1], ms) for i, (number, ms) in kernels if self._key(number).op not in staying
        ]
        if leaving:
            most_ms = split.added_ms * math.ceil(len(leaving) / split.ops) + split.slowdown * sum(
                ms for _, ms in leaving
            )
            ops = some(list({op: None for op, _ in leaving}), 3)
            message = f"{ops} was in none of the models that were timed on this NPU, and may fall back to the CPU"
            message += f", which could add {most_ms:.3g} ms; measure the model"
            yield Doubt("npu_fallback", message, "bounded", "", 0.0, 0.0, most_ms)

    def _untimed_sizes(self, found: Times, table: KernelTable) -> Iterator[Doubt]:
        """The estimate's own error already counts these."""
        outside_ms = found.untimed_size_ms
        if (share := outside_ms.sum() / found.total_ms) >= _NOTABLE_SHARE:
            name, op = table.listing.label(int(outside_ms.argmax()))
            message = f"{share:.0%} of the time is in layers of sizes that the predictor never timed"
            own_name = name.partition(";")[0]  # TFLite joins the names of all the ops that it fused
            yield Doubt("untimed_size", f"{message}, such as {own_name} ({op})", "bounded")


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
