"""Looking at TensorFlow graphs: listing, running and comparing them."""

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.tensorflow.ends import Ends, producer
from edgemeter.prepare.checking import Array
from edgemeter.prepare.samples import Feeding, by_slot, value_for
from edgemeter.prepare.sources import open_source
from edgemeter.prepare.tf.diffing import differences
from edgemeter.prepare.tf.document import Document, as_message, check_structure, open_document
from edgemeter.prepare.tf.feeds import describe_ends, slots_of
from edgemeter.prepare.tf.session import Loaded
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError, some
from edgemeter.records.files import StrPath, check_output, write_atomic
from edgemeter.records.results.graph_listing import GraphListing, ListedNode
from edgemeter.runtimes.loading import Model


def list_nodes(model: Model, *, signature: str | None = None, input_shapes: InputShapes | None = None) -> GraphListing:
    """A graph's nodes, and the inputs and outputs that it states or that its edges imply."""
    document = open_document(open_source(model), None, signature, input_shapes)
    warnings = document.source.warnings
    try:
        ends = document.ends()
    except EdgemeterError as error:
        ends = Ends({}, {})
        warnings.append(f"no inputs or outputs were found: {error.cause}")
    inputs, outputs = map(tuple, describe_ends(document, ends))
    return GraphListing(
        model=document.name,
        format=document.kind,
        nodes=tuple(
            ListedNode(node.name, node.op, tuple(node.input), node.device or None) for node in document.graph_def.node
        ),
        functions=tuple(function.signature.name for function in document.graph_def.library.function),
        inputs=inputs,
        outputs=outputs,
        signature={key: edge for side in ends for key, edge in side.items() if key != edge},
        variables=tuple(document.variables()),
        savers=tuple(saver.restore_op_name for saver in document.savers()),
        table_initializers=tuple(document.initializers()),
        gradients=dict(document.gradients),
        quantized=tuple(item.name for item in document.items),
        warnings=(*document.source.notes, *warnings),
    )


class GraphFunction:
    """A graph as a function. Give its inputs in order or by name; it returns one array, or a tuple of several."""

    def __init__(self, document: Document) -> None:
        check_structure(document)
        self._loaded = Loaded(document, document.ends())
        if self._loaded.obstacle:
            self.close()
            raise self._loaded.obstacle
        self._slots = slots_of(self._loaded)
        self.inputs, self.outputs = map(list[str], self._loaded.ends)
        self.warnings = document.source.warnings

    def __call__(self, /, *values: Any, **named: Any) -> Array | tuple[Array, ...]:
        if len(values) > len(self.inputs):
            cause = f"it takes {len(self.inputs)} inputs, not {len(values)}"
            raise EdgemeterError(self._loaded.name, cause, f"Give {some(self.inputs, 10) or 'none'}")
        results = tuple(self.run(dict(zip(self.inputs, values, strict=False)) | named).values())
        return results[0] if len(results) == 1 else results

    def run(self, inputs: Mapping[str, Any], output: StrPath | None = None) -> dict[str, Array]:
        """Each output by its name, saved in the .npz file `output` too. An input with a default may be left out."""
        loaded = self._loaded
        if output is not None:
            check_output(output, [*loaded.document.source.files, *Feeding(inputs=inputs).files()])
        given = by_slot(loaded.name, self._slots, inputs)
        needed = [
            key
            for key, edge in loaded.ends.inputs.items()
            if loaded.nodes[producer(edge)].op != "PlaceholderWithDefault"
        ]
        if absent := [key for key in needed if key not in given]:
            raise EdgemeterError(
                loaded.name, f"no value is given for {some(absent)}", f"Give --input {absent[0]}=FILE.npy, or a value"
            )
        sample = [value_for(slot, given[slot.name]) if slot.name in given else None for slot in self._slots]
        results = dict(zip(self.outputs, loaded(sample), strict=True))
        if output is not None:
            write_atomic(output, _npz(results))
        return results

    def close(self) -> None:
        """Free the session."""
        self._loaded.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _npz(arrays: Mapping[str, Array]) -> bytes:
    with io.BytesIO() as data:
        with zipfile.ZipFile(data, "w") as archive:
            for name, array in arrays.items():
                with archive.open(re.sub(r"[^\w\-]", "_", name) + ".npy", "w", force_zip64=True) as file:
                    np.save(file, array.astype(bytes) if array.dtype.kind == "O" else array, allow_pickle=False)
        return data.getvalue()


def load(
    model: Model,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    checkpoint: StrPath | None = None,
    signature: str | None = None,
    input_shapes: InputShapes | None = None,
) -> GraphFunction:
    """A graph with its variables restored and its tables filled. `inputs` may name any tensors to feed."""
    document = open_document(open_source(model), checkpoint, signature, input_shapes)
    document.choose_outputs(outputs)
    if inputs:
        ends = document.ends()
        fed = {
            name: name
            for name in inputs
            if name and name not in ends.inputs and name.removesuffix(":0") not in ends.inputs.values()
        }
        document.stated = document.ends_for(ends.outputs, fed | ends.inputs)
    return GraphFunction(document)


def run(
    model: Model,
    inputs: Mapping[str, Any],
    *,
    outputs: Sequence[str] = (),
    checkpoint: StrPath | None = None,
    signature: str | None = None,
    input_shapes: InputShapes | None = None,
) -> dict[str, Array]:
    """Run a graph once. A value is an array, a string, a number or the path of a .npy file."""
    settings: dict[str, Any] = {"checkpoint": checkpoint, "signature": signature, "input_shapes": input_shapes}
    with load(model, inputs=list(inputs), outputs=outputs, **settings) as function:
        return function.run(inputs)


@collector_paused()
def diff(a: Model, b: Model, *, nan_equal: bool = False) -> list[str]:
    """A line for each difference, in whichever order nodes and functions stand. None means that they are equal."""
    first, second = (open_document(open_source(each)) for each in (a, b))
    found = list(differences(first.graph_def, second.graph_def, nan_equal))
    if first.kind == second.kind and first.kind in ("GraphItem", "QuantizedGraph"):
        wrappers = [as_message(each, each.kind) for each in (first, second)]
        for wrapper in wrappers:
            wrapper.ClearField(wrapper.DESCRIPTOR.fields_by_number[1].name)
        found += differences(wrappers[0], wrappers[1], nan_equal)
    return found
