"""TensorFlow's quantize-training rewrite."""

from dataclasses import replace

from edgemeter.formats.tensorflow.ends import VARIABLES
from edgemeter.prepare.tf.codebooks import with_constants
from edgemeter.prepare.tf.document import Document
from edgemeter.prepare.tf.edges import nodes_by_name, tensorflow
from edgemeter.prepare.tf.session import running
from edgemeter.records.errors import EdgemeterError


def fake_quantized(document: Document, bits: int) -> Document:
    result = replace(document.copy(), items=[], kind="GraphDef" if document.items else document.kind)
    with running(document.name):
        given = with_constants(document.graph_def, document.items)
        result.graph_def.CopyFrom(tensorflow().compat.v1.train.do_quantize_training_on_graphdef(given, bits))
    old = nodes_by_name(document.graph_def)
    added = [node for node in result.graph_def.node if node.name not in old]
    if not (count := sum(node.op.startswith("QuantizeAndDequantize") for node in added)):
        raise EdgemeterError(document.name, "it has no Conv2D or MatMul outside its functions", "Freeze it first")
    document.source.notes.append(f"{count} tensors are rounded to {bits} bits")
    if ranges := sum(node.op in VARIABLES for node in added):
        document.source.notes.append(
            f"{ranges} new variables track their ranges from the first run on, so the result is not frozen"
        )
    return result
