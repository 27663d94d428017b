"""LiteRT's quantizer, and what it takes to give it any TFLite file and to get the whole model back."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from edgemeter.formats.extras import need
from edgemeter.formats.tflite.ops import DTYPES
from edgemeter.prepare.quantization.calibration import Range, is_mask
from edgemeter.prepare.quantization.quantizer import Plan, Quantizer, Work
from edgemeter.prepare.quantization.steps import STATIC
from edgemeter.prepare.repair.float_model import Key, key_of
from edgemeter.prepare.tflite.files import load_tflite, op_name, packed, with_appended_files
from edgemeter.prepare.tflite.float_model import SIGNATURE, TfliteFloatModel
from edgemeter.records.errors import UsageError

_FOUR_BIT_OPS = ("FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP")
_RECIPES = {
    "int8": "static_wi8_ai8",
    "int16": "static_wi8_ai16",
    "dynamic": "dynamic_wi8_afp32",
    "weights": "weight_only_wi8_afp32",
    "int4": "dynamic_wi4_afp32",
}
_LABEL = re.compile(rb"s([0-9]+)t([0-9]+)_(.*)", re.DOTALL)


def _label(number: int, slot: int | None) -> str:
    return f"s{number}t{slot}_"


class TfliteQuantizer(Quantizer):
    """The library wants a unique name for every tensor, so each is labelled with its place while it works."""

    takes_float16 = True
    calibrates_branches = False
    slow_when_dynamic = ()
    scales_each_row = True
    levels = 127

    def __init__(self, work: Work):
        if work.weight_bits == 7:
            cause = "LiteRT's quantizer has no 7 bits, and its sums need none"
            raise UsageError("--weight-bits", cause, "Leave it out")
        self.work = work
        self.name = work.graphs[0].name
        self.library = need("litert_quantizer.quantizer", self.name)
        self._model = TfliteFloatModel(work)
        self._calibrated: dict[str, Any] | None = None
        # The quantizer would take the weights on the left of a product, which LiteRT then can't run.
        products = (node for graph in work.graphs for node in graph.walk() if node.source_op == "BATCH_MATMUL")
        self._unfit = [key_of(node.outputs[0]) for node in products if node.inputs[0].constant]

    @property
    def model(self) -> TfliteFloatModel:
        return self._model

    def quantize(self, plan: Plan) -> bytes:
        before = self.model.edited(plan.edits)
        names = [[tensor.name or b"" for tensor in subgraph.tensors or ()] for subgraph in before.subgraphs]
        unfit = {key: "float" for key in self._unfit if plan.steps.get(key, plan.kind) in ("dynamic", "int4")}
        steps = _steps_by_label(before, {**plan.steps, **unfit})
        for number, subgraph in enumerate(before.subgraphs):
            for slot, tensor in enumerate(subgraph.tensors or ()):
                tensor.name = _label(number, slot).encode()
        data = packed(before)
        recipe = self._recipe(plan.kind, before)
        ranges = None
        if plan.kind in STATIC:
            ranges = self._ranges(plan, before, names, lambda: self._calibrate(data, recipe))
            steps |= dict.fromkeys(_beside_masks(before, ranges), "float")
        scopes = defaultdict(list)
        for label, step in steps.items():
            scopes[step].append(label)
        for step, labels in sorted(scopes.items()):
            recipe += self._within(f"(?:^|;)(?:{'|'.join(labels)});", step)
        quantizer = self.library.Quantizer(bytearray(data))
        quantizer.load_quantization_recipe(recipe)
        after = load_tflite(bytes(quantizer.quantize(ranges).quantized_model))
        _restore(before, after, names)
        after.signatureDefs = after.signatureDefs if self.model.had_signatures else None
        return with_appended_files(packed(after), self.work.graphs[0].files()[0])

    def _rules(self, kind: str) -> list[dict[str, Any]]:
        if kind == "fp16":
            manager = need("litert_quantizer.recipe_manager", self.name).RecipeManager()
            manager.add_weight_only_config(".*", "*", 16, algorithm_key="float_casting")
            return list(manager.get_quantization_recipe())
        rules = getattr(need("litert_quantizer.recipe", self.name), _RECIPES[kind])()
        if kind == "int4":  # the ops that have kernels for it
            return [each | {"operation": op} for each in rules for op in _FOUR_BIT_OPS]
        if kind in STATIC:  # whose recipes leave a table in float
            rules += [each | {"operation": "EMBEDDING_LOOKUP"} for each in self._rules("dynamic")]
        return list(rules)

    def _within(self, scope: str, step: str) -> list[dict[str, Any]]:
        """Rules for some ops. A later scope overrides an earlier one, and one with the same pattern replaces it."""
        in_float = [{"regex": scope, "operation": "*", "algorithm_key": "no_quantize"}]
        return in_float + [each | {"regex": f"(?:{scope})"} for each in (self._rules(step) if step != "float" else ())]

    def _recipe(self, kind: str, model: Any) -> list[dict[str, Any]]:
        recipe = self._rules(kind)
        if kind in STATIC and (bodies := _uncalibrated(model)):
            recipe += self._within(f"^s(?:{'|'.join(map(str, bodies))})t", "dynamic")
        return recipe

    def _ranges(
        self, plan: Plan, model: Any, names: list[list[bytes]], calibrate: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """The plan's. The library's calibrator finds those in other signatures and inside composite ops."""
        if self._calibrated is None:
            self._calibrated = calibrate() if len(names) > 1 else {}
        tensors = model.subgraphs[self.model.number].tensors
        ranges = {label: dict(own) for label, own in self._calibrated.items()}
        for (slot, name), (low, high) in plan.ranges.items():
            place = names[self.model.number].index(name.encode()) if slot is None else slot
            shape = (1,) * len(tensors[place].shape or ())  # as the library keeps them
            ranges[_label(self.model.number, place)] = {
                "min": np.full(shape, low, "f"),
                "max": np.full(shape, high, "f"),
            }
        return ranges

    def _calibrate(self, data: bytes, recipe: list[dict[str, Any]]) -> dict[str, Any]:
        # Its default, a slow moving average, keeps little more than the first sample's ranges.
        calibrator = need("litert_quantizer.calibrator", self.name).Calibrator(
            _without_unread_results(data), num_threads=1, qsv_update_func=_widest
        )
        manager = need("litert_quantizer.recipe_manager", self.name).RecipeManager()
        manager.load_quantization_recipe(recipe)
        feeds = {
            graph.signature or SIGNATURE: self.model.feeds(graph.inputs, graph.signature, samples)
            for graph, samples in zip(self.work.graphs, self.work.samples, strict=True)
        }
        calibrator.calibrate(feeds, manager)
        return dict(calibrator.get_model_qsvs())

    @staticmethod
    def float_weights(data: bytes) -> Counter[str]:
        """The elements of the weight matrices that are still float32, by the type of op that reads them."""
        model = load_tflite(data)
        found = Counter[str]()
        seen = set()
        for subgraph in model.subgraphs:
            for operator in subgraph.operators or ():
                for tensor in (subgraph.tensors[slot] for slot in operator.inputs or () if slot >= 0):
                    stored = model.buffers[tensor.buffer].data
                    is_matrix = sum(size > 1 for size in tensor.shape or ()) > 1
                    if (
                        stored is not None
                        and is_matrix
                        and DTYPES[tensor.type] == "float32"
                        and tensor.buffer not in seen
                    ):
                        seen.add(tensor.buffer)
                        found[op_name(model, operator)] += len(stored) // 4
        return found


def _steps_by_label(model: Any, steps: Mapping[Key, str]) -> dict[str, str]:
    """Of the ops' results, and of the model's own inputs that those ops read."""
    found: dict[str, str] = {}
    for number, subgraph in enumerate(model.subgraphs):
        names = [(tensor.name or b"").decode(errors="replace") for tensor in subgraph.tensors or ()]
        own = {slot: steps.get((slot, name)) or steps.get((None, name)) for slot, name in enumerate(names)}
        for operator in subgraph.operators or ():
            if step := next(filter(None, map(own.get, operator.outputs or ())), None):
                inputs = set(operator.inputs or ()).intersection(subgraph.inputs or ())
                found |= {_label(number, slot): step for slot in (*operator.outputs, *sorted(inputs))}
    return found


def _uncalibrated(model: Any) -> list[int]:
    """The subgraphs of loops and branches, which the calibrator does not enter. Only their weights become int8."""
    reached = {signature.subgraphIndex for signature in model.signatureDefs}
    for number, subgraph in enumerate(model.subgraphs):
        options = (operator.builtinOptions2 for operator in subgraph.operators or () if number in reached)
        reached.update(getattr(option, "decompositionSubgraphIndex", number) for option in options)
    return [number for number in range(len(model.subgraphs)) if number not in reached]


def _beside_masks(model: Any, ranges: dict[str, Any]) -> list[str]:
    """The labels of the results of ops that read or write a mask's huge values."""
    masks = {name for name, own in ranges.items() if own and is_mask(*_range(own))}
    return [
        _label(number, slot)
        for number, subgraph in enumerate(model.subgraphs if masks else ())
        for op in subgraph.operators or ()
        if any(_label(number, each) in masks for each in (*op.inputs, *op.outputs))
        for slot in op.outputs
    ]


def _restore(before: Any, after: Any, names: list[list[bytes]]) -> None:
    """The tensors' names, and the signatures. An input or output keeps its name even if it is a new tensor."""
    for old, new, own in zip(before.subgraphs, after.subgraphs, names, strict=True):
        ends = dict(zip(_ends(new), _ends(old), strict=True))
        displaced = {was for slot, was in ends.items() if slot != was}
        for slot, tensor in enumerate(new.tensors or ()):
            if slot in ends:
                tensor.name = own[ends[slot]]
            elif label := _LABEL.fullmatch(tensor.name or b""):
                name = names[int(label[1])][int(label[2])]
                tensor.name = name + (label[3] or (b"_inner" if slot in displaced else b""))
    after.signatureDefs = [_moved(signature, before.subgraphs, after.subgraphs) for signature in before.signatureDefs]


def _without_unread_results(data: bytes) -> bytes:
    """The calibrator reads every tensor that has a name, and a loop gives no memory to results that nothing reads."""
    model = load_tflite(data)
    for subgraph in model.subgraphs:
        read = {slot for operator in subgraph.operators or () for slot in operator.inputs or ()}.union(_ends(subgraph))
        for operator in (each for each in subgraph.operators or () if op_name(model, each) in ("WHILE", "IF")):
            for slot in set(operator.outputs or ()) - read:
                subgraph.tensors[slot].name = b""
    return packed(model)


def _ends(subgraph: Any) -> list[int]:
    return [*(subgraph.inputs or ()), *(subgraph.outputs or ())]


def _moved(signature: Any, before: list[Any], after: list[Any]) -> Any:
    """A copy that points at the tensors which now stand where its own did."""
    old = before[signature.subgraphIndex]
    new = after[signature.subgraphIndex]
    moved = deepcopy(signature)
    for side in ("inputs", "outputs"):
        places = dict(zip(getattr(old, side) or (), getattr(new, side) or (), strict=True))
        for entry in getattr(moved, side) or ():
            entry.tensorIndex = places[entry.tensorIndex]
    return moved


def _range(stored: dict[str, Any]) -> Range:
    return float(np.min(stored["min"])), float(np.max(stored["max"]))


def _widest(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return new | {"min": np.minimum(old["min"], new["min"]), "max": np.maximum(old["max"], new["max"])} if old else new
