"""LiteRT's interpreter."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


class Model:
    """The public interpreter runs other signatures only with input copies included, so this calls its wrapper."""

    def __init__(self, source: str | bytes, options: dict[str, Any]) -> None:
        self.source = source
        self.options = options
        resolver = OpResolverType.AUTO
        if options["delegate"] == "none":
            resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        where = {"model_path" if isinstance(source, str) else "model_content": source}
        self.interpreter = Interpreter(**where, num_threads=options["threads"], experimental_op_resolver_type=resolver)
        self.wrapper = wrapper = self.interpreter._interpreter
        signature = options.get("signature")
        self.subgraph = 0 if signature is None else wrapper.GetSubgraphIndexFromSignature(signature)
        for spec in options["inputs"]:
            if list(wrapper.TensorSize(spec["slot"], self.subgraph)) != spec["shape"]:
                wrapper.ResizeInputTensor(spec["slot"], np.array(spec["shape"], np.int32), False, self.subgraph)
        wrapper.AllocateTensors(self.subgraph)
        self.run = partial(wrapper.Invoke, self.subgraph)

    def feed(self) -> None:
        self.arrays = {spec["slot"]: self.options["make_input"](spec) for spec in self.options["inputs"]}
        for slot, array in self.arrays.items():
            self.wrapper.SetTensor(slot, array, self.subgraph)

    def delegation(self) -> dict[str, Any] | None:
        """A partition lists only its own inputs and outputs; the ops between them are the ones it took."""
        if self.options["delegate"] == "none" or self.subgraph != 0:  # only the first subgraph's ops are listed
            return None
        ops = self.interpreter._get_ops_details()
        partitions = [op for op in ops if op["op_name"] == "DELEGATE"]
        ops = [op for op in ops if op["op_name"] != "DELEGATE"]
        producers = {tensor: op for op in ops for tensor in op["outputs"]}
        taken = set()
        for partition in partitions:
            edge = set(partition["inputs"])
            pending = list(partition["outputs"])
            while pending:
                tensor = pending.pop()
                if tensor not in edge and tensor in producers and producers[tensor]["index"] not in taken:
                    taken.add(producers[tensor]["index"])
                    pending.extend(producers[tensor]["inputs"])
        return {
            "partitions": len(partitions),
            "delegated": Counter(op["op_name"] for op in ops if op["index"] in taken),
            "fallback": Counter(op["op_name"] for op in ops if op["index"] not in taken),
        }

    def profile(self, runs: int) -> list[list[tuple[str, str, float]]]:
        from .worker_profiler import profile

        self.run()
        arrays = {slot: self.wrapper.GetTensor(slot, self.subgraph) for slot in self.options["outputs"]} | self.arrays
        named = {self.wrapper.TensorName(slot, self.subgraph): array for slot, array in arrays.items()}
        return profile(self.source, self.options, self.options["signature"], named, runs)

    def shapes(self, names: list[str]) -> dict[str, tuple[list[int], str]]:
        self.run()
        return {name: (self.wrapper.TensorSize(int(name), self.subgraph).tolist(), "") for name in names}

    def compute(self, arrays: list[Any]) -> list[Any]:
        wrapper = self.wrapper
        slots = [spec["slot"] for spec in self.options["inputs"]]
        for slot, array in zip(slots, arrays):
            if tuple(wrapper.TensorSize(slot, self.subgraph)) != array.shape:
                wrapper.ResizeInputTensor(slot, np.array(array.shape, np.int32), False, self.subgraph)
        wrapper.AllocateTensors(self.subgraph)
        wrapper.ResetVariableTensors()
        for slot, array in zip(slots, arrays):
            wrapper.SetTensor(slot, array, self.subgraph)
        self.run()
        return [wrapper.GetTensor(slot, self.subgraph) for slot in self.options["outputs"]]
