"""GraphDefs, SavedModels, checkpoints and Keras models."""

from edgemeter.formats.format import MAX_PROTOBUF_BYTES, Format

TENSORFLOW = Format(
    name="tensorflow",
    title="TensorFlow",
    read="edgemeter.formats.tensorflow.files:read_tensorflow",
    has_signatures=True,
    max_bytes=MAX_PROTOBUF_BYTES,
    classes=("GraphDef", "MetaGraphDef"),
    convert="edgemeter.prepare.tf.converting:convert",
    open_weights="edgemeter.prepare.weights.opening:open_tensorflow",
)
KERAS = Format(
    name="keras",
    title="Keras",
    read=None,
    magic=(0, b"\x89HDF"),
    marker=r"config\.json",
    read_path="edgemeter.formats.tensorflow.keras_reader:read_keras_file",
    needs_framework=True,
    classes=("keras.Model",),
    read_object="edgemeter.formats.tensorflow.keras_reader:read_keras_model",
    convert="edgemeter.prepare.tf.converting:convert",
    open_weights="edgemeter.prepare.weights.opening:open_tensorflow",
)
