"""What a TensorFlow graph holds, node by node."""

from typing import Any

import msgspec

from edgemeter.records.results.inspection import Port


class ListedNode(msgspec.Struct, frozen=True):
    name: str
    op: str
    inputs: tuple[str, ...]
    device: str | None


class GraphListing(msgspec.Struct, frozen=True, kw_only=True):
    """Inputs and outputs are named as tensors. `signature` gives the tensor for each key of a signature."""

    model: str
    format: str
    nodes: tuple[ListedNode, ...]
    functions: tuple[str, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    signature: dict[str, str]
    variables: tuple[str, ...]
    savers: tuple[str, ...]  # each by the node that restores
    table_initializers: tuple[str, ...]
    gradients: dict[str, str]  # a GraphItem's, each with its target
    quantized: tuple[str, ...]  # a QuantizedGraph's items
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The JSON object that `graph list --json` prints."""
        return dict(msgspec.to_builtins(self))
