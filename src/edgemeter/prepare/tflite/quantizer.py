"""LiteRT's quantizer, and what it takes to give it any TFLite file and to get the whole model back."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from edgemeter.formats.extras import need
from edgemeter.formats.tflite.ops import DTYPES
from edgemeter.graph.model import Graph, Node
from edgemeter.prepare.checking import Sample
from edgemeter.prepare.quantization.calibration import CLIPPING_SAMPLES, Range, clipped, is_mask
from edgemeter.prepare.quantization.quantizer import Quantizer, Recipe
from edgemeter.prepare.tflite.files import (
    load_tflite,
    new_signature,
    op_name,
    packed,
    widen_halves,
    with_appended_files,
)
from edgemeter.records.errors import UsageError

_SIGNATURE = "serving_default"
_FOUR_BIT_OPS = ("FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP")
_LABEL = re.compile(rb"s([0-9]+)t([0-9]+)_(.*)", re.DOTALL)


class TfliteQuantizer(Quantizer):
    """The library wants a unique name for every tensor, so each is labelled with its place while it works."""

    takes_float16 = True
    calibrates_branches = False
    slow_when_dynamic = ()

    def __init__(self, graphs: Sequence[Graph], recipe: Recipe, samples: Sequence[list[Sample]], notes: list[str]):
        if recipe.weight_bits == 7:
            raise UsageError(
                "--weight-bits", "LiteRT's quantizer has no 7 bits, and its sums need none", "Leave it out"
            )
        self.name = graphs[0].name
        self.path = graphs[0].files()[0]
        self.kind = recipe.kind
        self.library = need("litert_quantizer.quantizer", self.name)
        self.original, model = (load_tflite(Path(self.path).read_bytes()) for _ in range(2))
        widen_halves(model)
        for number, subgraph in enumerate(model.subgraphs):
            for slot, tensor in enumerate(subgraph.tensors or ()):
                tensor.name = f"s{number}t{slot}_".encode()
        if not model.signatureDefs:  # calibration goes through one
            ends = ([str(each) for each in range(len(side))] for side in (graphs[0].inputs, graphs[0].outputs))
            model.signatureDefs = [new_signature(model, _SIGNATURE, *ends)]
        self.data = packed(model)
        self.feeds = {}
        self.entries = {signature.subgraphIndex for signature in model.signatureDefs}
        signatures = {signature.signatureKey.decode(): signature for signature in model.signatureDefs}
        for graph, own in zip(graphs, samples, strict=True):
            key = graph.signature or _SIGNATURE
            names = {entry.tensorIndex: entry.name.decode() for entry in signatures[key].inputs}
            self.feeds[key] = [{names[t.slot]: x for t, x in zip(graph.inputs, each, strict=True)} for each in own]
        # The quantizer would take the weights on the left of a product, which LiteRT then can't run.
        products = (node for graph in graphs for node in graph.walk() if node.source_op == "BATCH_MATMUL")
        self._unfit = [node for node in products if node.inputs[0].constant and self.kind in ("dynamic", "int4")]
        self._ranges: dict[str, dict[str, Any]] = {}  # by the method of calibration

    def quantize(self, skipped: Sequence[Node], layers: Sequence[Node] = (), calibration: str = "minmax") -> bytes:
        """Both `skipped` and `layers` stay in float."""
        quantizer = self._quantizer()
        ranges = None
        labels = self._labels([*skipped, *layers, *self._unfit])
        if self.kind == "int8":
            ranges = {key: dict(value) for key, value in self._calibrated(calibration).items()}
            labels += self._beside_masks(ranges)
        every = need("litert_quantizer.qtyping", self.name).TFLOperationName.ALL_SUPPORTED
        if labels:
            quantizer.update_quantization_recipe(f"(?:^|;)(?:{'|'.join(labels)});", every, algorithm_key="no_quantize")
        model = load_tflite(bytes(quantizer.quantize(ranges).quantized_model))
        self._restore(model)
        return with_appended_files(packed(model), self.path)

    def _quantizer(self) -> Any:
        recipes = need("litert_quantizer.recipe", self.name)
        quantizer = self.library.Quantizer(bytearray(self.data))
        if self.kind == "fp16":
            quantizer.add_weight_only_config(".*", "*", 16, algorithm_key="float_casting")
            return quantizer
        recipe = recipes.static_wi8_ai8() if self.kind == "int8" else recipes.dynamic_wi8_afp32()
        if self.kind == "int4":  # the ops that have kernels for it
            recipe = [each | {"operation": op} for each in recipes.dynamic_wi4_afp32() for op in _FOUR_BIT_OPS]
        if self.kind == "int8" and (bodies := self._uncalibrated()):
            scope = f"^s(?:{'|'.join(map(str, bodies))})t"
            recipe.append({"regex": scope, "operation": "*", "algorithm_key": "no_quantize"})
            recipe += [each | {"regex": f"{scope}[0-9]"} for each in recipes.dynamic_wi8_afp32()]
        quantizer.load_quantization_recipe(recipe)
        return quantizer

    def _uncalibrated(self) -> list[int]:
        """The subgraphs of loops and branches, which the calibrator does not enter. Only their weights become int8."""
        reached = set(self.entries)
        for number, subgraph in enumerate(self.original.subgraphs):
            options = (operator.builtinOptions2 for operator in subgraph.operators or () if number in reached)
            reached.update(getattr(option, "decompositionSubgraphIndex", number) for option in options)
        return [number for number in range(len(self.original.subgraphs)) if number not in reached]

    def _calibrated(self, calibration: str) -> dict[str, Any]:
        if not self._ranges:
            # Its default, a slow moving average, keeps little more than the first sample's ranges.
            calibrator = need("litert_quantizer.calibrator", self.name).Calibrator(
                _without_unread_results(self.data), num_threads=1, qsv_update_func=_widest
            )
            recipe = need("litert_quantizer.recipe_manager", self.name).RecipeManager()
            recipe.load_quantization_recipe(self._quantizer().get_quantization_recipe())
            calibrator.calibrate(self.feeds, recipe)
            self._ranges["minmax"] = calibrator.get_model_qsvs()
        if calibration not in self._ranges:
            widest = self._ranges["minmax"]
            narrow = clipped({name: _range(own) for name, own in widest.items() if own}, self._runs(), calibration)
            self._ranges[calibration] = widest | {
                name: own
                | {end: np.full_like(own[end], x) for end, x in zip(("min", "max"), narrow[name], strict=True)}
                for name, own in widest.items()
                if own and narrow[name] != _range(own)
            }
        return self._ranges[calibration]

    def _runs(self) -> Iterator[dict[str, Any]]:
        """The results of each signature's ops, on each of some samples."""
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(model_content=self.data, experimental_preserve_all_tensors=True)
        model = load_tflite(self.data)
        for signature in model.signatureDefs:
            subgraph = model.subgraphs[number := signature.subgraphIndex]
            key = signature.signatureKey.decode()
            slots = [
                slot for op in subgraph.operators if op_name(model, op) not in ("WHILE", "IF") for slot in op.outputs
            ]
            floats = [slot for slot in slots if DTYPES[subgraph.tensors[slot].type] == "float32"]
            for feed in self.feeds[key][:CLIPPING_SAMPLES]:
                interpreter.get_signature_runner(key)(**feed)
                yield {f"s{number}t{slot}_": interpreter.get_tensor(int(slot), number) for slot in floats}

    def _beside_masks(self, ranges: dict[str, Any]) -> list[str]:
        """The labels of the results of ops that read or write a mask's huge values."""
        masks = {name for name, own in ranges.items() if own and is_mask(*_range(own))}
        return [
            f"s{number}t{slot}_"
            for number, subgraph in enumerate(self.original.subgraphs if masks else ())
            for op in subgraph.operators or ()
            if any(f"s{number}t{each}_" in masks for each in (*op.inputs, *op.outputs))
            for slot in op.outputs
        ]

    def _labels(self, skipped: Sequence[Node]) -> list[str]:
        """Of the results of the skipped ops, and of the model's own inputs that only they read."""
        wanted = {(tensor.slot, tensor.name) for node in skipped for tensor in node.outputs}
        labels: list[str] = []
        for number, subgraph in enumerate(self.original.subgraphs):
            names = [(tensor.name or b"").decode(errors="replace") for tensor in subgraph.tensors or ()]
            slots = {slot for slot, name in enumerate(names) if (slot, name) in wanted}
            readers = (op for op in subgraph.operators or () if not slots.isdisjoint(op.outputs or ()))
            slots |= {slot for op in readers for slot in op.inputs or ()}.intersection(subgraph.inputs or ())
            labels += (f"s{number}t{slot}_" for slot in sorted(slots))
        return labels

    def _restore(self, model: Any) -> None:
        """The tensors' names, and the signatures. An input or output keeps its name even if it is a new tensor."""
        for old, new in zip(self.original.subgraphs, model.subgraphs, strict=True):
            ends = dict(zip(_ends(new), _ends(old), strict=True))
            displaced = {was for slot, was in ends.items() if slot != was}
            for slot, tensor in enumerate(new.tensors or ()):
                if slot in ends:
                    tensor.name = old.tensors[ends[slot]].name
                elif label := _LABEL.fullmatch(tensor.name or b""):
                    name = self.original.subgraphs[int(label[1])].tensors[int(label[2])].name or b""
                    tensor.name = name + (label[3] or (b"_inner" if slot in displaced else b""))
        model.signatureDefs = self.original.signatureDefs and [
            _moved(signature, self.original.subgraphs, model.subgraphs) for signature in self.original.signatureDefs
        ]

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
