"""From a Graph to the kernels that a runtime runs.

1. Folding flattens branches and loops, and drops what the runtime computes as it loads.
2. The Dialect's passes run in its order. Most apply one stage of rules: `qdq`, `chain` (spelled-out norms and
   activations), `convert` (a converter's work), `simplify` (an exporter's roundabout spelling), `prologue` (padding
   before a convolution) and `epilogue` (a ReLU after it). Layouts are chosen with the epilogues, and each change of
   layout adds a kernel. For `--precision`, a quantizer's pass changes the kernels' types.
3. Sizing gives each kernel a key, `op/precision/variant`, and a Size.
4. Partitioning puts the kernels that a `host:` rule names on the CPU, and adds a transfer for each tensor that crosses.

Readers don't fold: a Graph holds the model's own ops, and `rules/converters.py` does a converter's work once for all
formats. ExecuTorch's converter is a whole rewrite of the Graph (`formats/executorch/exporting.py`), which both the
probes' writer and predictions use.
"""
