"""A TFLite model with float32 weights and a signature, as LiteRT's quantizer takes it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgemeter.formats.tflite.ops import BUILTINS, DTYPES
from edgemeter.graph.model import Node, Tensor
from edgemeter.prepare.checking import Array, Sample
from edgemeter.prepare.quantization.quantizer import Work
from edgemeter.prepare.repair.float_model import Disturbed, Edits, FloatModel, Key, factor_key, key_of
from edgemeter.prepare.tflite.files import load_tflite, new_signature, packed, widen_halves

SIGNATURE = "serving_default"  # of a model that had none

_WEIGHT_AXES = {"CONV_2D": (0, 3), "DEPTHWISE_CONV_2D": (3, 0), "FULLY_CONNECTED": (0, 1)}


class TfliteFloatModel(FloatModel):
    def __init__(self, work: Work) -> None:
        self.graph = graph = work.graphs[0]
        self._data = Path(graph.files()[0]).read_bytes()
        self._model = model = load_tflite(self._data)
        self.had_signatures = bool(model.signatureDefs)
        ops = sum(len(each.operators or ()) for each in model.subgraphs)
        widen_halves(model)
        if is_widened := ops > sum(len(each.operators or ()) for each in model.subgraphs):
            self.graph = work.read(packed(model))
        if not self.had_signatures:  # calibration goes through one
            ends = ([str(each) for each in range(len(side))] for side in (graph.inputs, graph.outputs))
            model.signatureDefs = [new_signature(model, SIGNATURE, *ends)]
        if is_widened or not self.had_signatures:
            self._data = packed(model)
        self._key = graph.signature or SIGNATURE
        self.number: int = self._signature(model).subgraphIndex  # of the main signature's subgraph

    def _signature(self, model: Any, key: str | None = None) -> Any:
        return next(each for each in model.signatureDefs if each.signatureKey.decode() == (key or self._key))

    def feeds(self, inputs: Sequence[Tensor], signature: str | None, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """By the names that the signature gives its inputs."""
        entries = self._signature(self._model, signature or SIGNATURE).inputs
        names = {entry.tensorIndex: entry.name.decode() for entry in entries}
        return [{names[t.slot]: x for t, x in zip(inputs, sample, strict=True)} for sample in samples]

    def weight(self, tensor: Tensor) -> Array | None:
        stored = self._model.subgraphs[self.number].tensors[tensor.slot]
        data = self._model.buffers[stored.buffer].data
        if data is None or DTYPES[stored.type] != "float32" or stored.sparsity or len(data) != 4 * tensor.size:
            return None
        return np.frombuffer(data, "<f4").reshape(tensor.dims)

    def weight_axes(self, node: Node) -> tuple[int, int] | None:
        return _WEIGHT_AXES.get(node.source_op)

    def runs(self, samples: Sequence[Sample]) -> Iterator[Mapping[Key, Array]]:
        graph = self.graph
        interpreter = _interpreter(self._data, experimental_preserve_all_tensors=True)
        read = {each for node in graph.nodes for each in node.inputs}.union(graph.outputs)
        # A loop gives no memory to results that nothing reads.
        results = [each for node in graph.nodes for each in node.outputs if each in read or not node.bodies]
        floats = [each for each in results if each.dtype == "float32"]
        for sample, feed in zip(samples, self.feeds(graph.inputs, self._key, samples), strict=True):
            interpreter.get_signature_runner(self._key)(**feed)
            given = {key_of(t): x for t, x in zip(graph.inputs, sample, strict=True) if t.dtype == "float32"}
            yield given | {key_of(each): interpreter.get_tensor(each.slot, self.number) for each in floats}

    def edited(self, edits: Edits) -> Any:
        """A copy, as the schema's objects."""
        model = load_tflite(self._data)
        main = _Editor(model, self.number)
        for (node, tensor), values in edits.weights.items():
            main.replace_constant(node, tensor, values)
        for readers, factors in edits.factors.items():
            source = readers[0].inputs[0].slot
            name = factor_key(readers)[1].encode()
            result = main.tensor_like(source, name)
            place = main.operators.index(main.operator_of(readers[0].outputs[0]))
            main.insert(place, "MUL", [source, main.constant(factors, name + b"/factors")], result)
            for node in readers:
                operator = main.operator_of(node.outputs[0])
                operator.inputs = [result, *operator.inputs[1:]]
        return model

    def disturbed(self, edits: Edits, tensors: Sequence[Tensor]) -> Disturbed:
        from ai_edge_litert import schema_py_generated as schema

        model = self.edited(edits)
        main = _Editor(model, self.number)
        signature = self._signature(model)
        names = {key_of(tensor): f"noise of {tensor.slot}" for tensor in tensors}
        for tensor in tensors:
            name = names[key_of(tensor)].encode()
            clean, noise = (main.tensor_like(tensor.slot, name + end) for end in (b", before", b""))
            operator = main.operator_of(tensor)
            operator.outputs = [clean if slot == tensor.slot else slot for slot in operator.outputs]
            main.insert(main.operators.index(operator) + 1, "ADD", [clean, noise], tensor.slot)
            main.subgraph.inputs = [*main.subgraph.inputs, noise]
            signature.inputs.append(schema.TensorMapT(name=name, tensorIndex=noise))
        runner = _interpreter(packed(model)).get_signature_runner(self._key)
        silence = {names[key_of(tensor)]: np.zeros(tensor.dims, np.float32) for tensor in tensors}
        outputs = {entry.tensorIndex: entry.name.decode() for entry in signature.outputs}

        def run(sample: Sample, noises: Mapping[Key, Array]) -> Sample:
            (feed,) = self.feeds(self.graph.inputs, self._key, [sample])
            found = runner(**feed | silence | {names[key]: x for key, x in noises.items()})
            return [found[outputs[tensor.slot]] for tensor in self.graph.outputs]

        return run


def _interpreter(data: bytes, **options: Any) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=data, num_threads=min(os.cpu_count() or 1, 4), **options)


class _Editor:
    """Adds tensors and ops to one subgraph."""

    def __init__(self, model: Any, number: int) -> None:
        from ai_edge_litert import schema_py_generated as schema

        self.schema = schema
        self.model = model
        self.subgraph = model.subgraphs[number]
        self.operators = self.subgraph.operators
        self._writers = {slot: operator for operator in self.operators for slot in operator.outputs or ()}

    def operator_of(self, result: Tensor) -> Any:
        return self._writers[result.slot]

    def _added(self, **fields: Any) -> int:
        self.subgraph.tensors.append(self.schema.TensorT(**fields))
        return len(self.subgraph.tensors) - 1

    def tensor_like(self, slot: int | None, name: bytes) -> int:
        like = self.subgraph.tensors[slot]
        return self._added(shape=like.shape, shapeSignature=like.shapeSignature, type=like.type, name=name)

    def _buffer(self, values: Array) -> int:
        self.model.buffers.append(self.schema.BufferT(np.frombuffer(values.astype("<f4").tobytes(), np.uint8)))
        return len(self.model.buffers) - 1

    def constant(self, values: Array, name: bytes) -> int:
        return self._added(shape=list(values.shape), buffer=self._buffer(values), name=name)

    def replace_constant(self, node: Node, tensor: Tensor, values: Array) -> None:
        operator = self.operator_of(node.outputs[0])
        others = [each.inputs for each in self.operators if each is not operator and each.inputs is not None]
        if any(tensor.slot in each for each in (*others, self.subgraph.outputs)):
            own = self.constant(values, f"{tensor.name}/{node.outputs[0].slot}".encode())
            operator.inputs = [own if slot == tensor.slot else slot for slot in operator.inputs]
        else:
            self.subgraph.tensors[tensor.slot].buffer = self._buffer(values)

    def insert(self, place: int, op: str, inputs: list[Any], result: int | None) -> None:
        """`op` is ADD or MUL."""
        codes = self.model.operatorCodes
        code = BUILTINS.index(op)
        if not any(each.builtinCode == code for each in codes):
            codes.append(self.schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        options = f"{op.title()}Options"
        operator = self.schema.OperatorT(
            opcodeIndex=[each.builtinCode for each in codes].index(code),
            inputs=inputs,
            outputs=[result],
            builtinOptionsType=getattr(self.schema.BuiltinOptions, options),
            builtinOptions=getattr(self.schema, f"{options}T")(),
        )
        self.operators.insert(place, operator)
