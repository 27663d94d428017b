"""The `graph` commands: listing, running, comparing and rewriting TensorFlow graphs."""

from edgemeter.api.graphs import GraphFunction, diff, list_nodes, load, run
from edgemeter.api.surgery import dequantize, fake_quantize, merge, obfuscate, quantize, rewrite
from edgemeter.prepare.tf.editing import Editor
from edgemeter.records.graph_listing import GraphListing

__all__ = [
    "Editor",
    "GraphFunction",
    "GraphListing",
    "dequantize",
    "diff",
    "fake_quantize",
    "list_nodes",
    "load",
    "merge",
    "obfuscate",
    "quantize",
    "rewrite",
    "run",
]
