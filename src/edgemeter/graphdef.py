"""The `graph` commands: listing, running, comparing and rewriting TensorFlow graphs."""

from edgemeter.prepare.tf.editing import Editor
from edgemeter.prepare.tf.surgery import dequantize, fake_quantize, merge, obfuscate, quantize, rewrite
from edgemeter.prepare.tf.viewing import GraphFunction, diff, list_nodes, load, run
from edgemeter.records.arguments import checked
from edgemeter.records.results.graph_listing import GraphListing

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

for _name in __all__:
    if not isinstance(globals()[_name], type):
        globals()[_name] = checked(globals()[_name])
        globals()[_name].__module__ = __name__  # where pickle will look for it
