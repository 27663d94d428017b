"""ExecuTorch's `.pte` programs."""

from edgemeter.formats.format import Format

XNNPACK = "XnnpackBackend"  # the `backend` of the ops in such a delegate
VIEW = "et_view"  # the `source_op` of a reshape that moves no data
UNDELEGATED = "portable"  # the `source_op` of an op that stays out of the delegate, though that has one like it

PTE = Format(
    name="pte",
    title="ExecuTorch",
    read="edgemeter.formats.executorch.reader:read_pte",
    magic=(4, b"ET12"),
    has_signatures=True,
    write="edgemeter.formats.executorch.writer:write_pte",
    ops_like="onnx",
    precisions=(("float32", 1.0), ("int8", 0.5), ("dynamic", 0.25), ("int4", 0.1)),
    stores_shapes=True,
    is_final=True,
    made_from="pytorch",
    write_program="edgemeter.prepare.executorch.exporting:to_pte",
)
