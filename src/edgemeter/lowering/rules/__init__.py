"""What runtimes and converters do to a model's ops, as rows of one table.

To add one, put a Rule in a module's `RULES`: its name, its probe, its stage, its patterns and its rewrite. From then on
`build` tries the probe, and predictors store the name, which never changes its meaning.

- `conv+relu`, `scale+matmul`, ...: the two run as one kernel.
- `slices:split`: slices that take a whole tensor apart become one split.
- `float16:as_float32`: a float16 model runs in float32.
- `chain:gelu`, ...: the spelled-out form becomes one op.
- `unify:layer_norm`, `convert:silu`, ...: in a table's predictor, the op has one form however the file spells it.
- `qdq:conv`, ...: the float op between dequantize and quantize becomes an integer op.
- `fold:constants`, ...: work on constants is done at load. `drop:identity`, ...: such ops are removed.
- `block:8`, `blocked:relu`, ...: float convolutions keep channels in blocks of 8, and these ops keep that layout.
- `layout:integer_last`, ...: integer convolutions run with channels last.
- `host:softmax/int8`, ...: the accelerator leaves that op, in that precision, to the CPU.

ONNX Runtime makes two of its fusions only where it knows the shapes as it loads. They are not applied to a file that
has free dimensions and leaves out most inner shapes.
"""
