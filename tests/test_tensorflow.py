import contextlib
import io
import os
import random
import sys
import tarfile
from pathlib import Path

import pytest
from helpers import PHONE, SHARED, kernels_of, needs_shared, refusal_allowed, weights
from tf_models import graph_def, keras, saved, tf, v1

import edgemeter
from edgemeter.formats import archives

layers = keras.layers


def cnn():
    """Names that say nothing, or the wrong thing."""
    x = v1.placeholder(tf.float32, (None, 12, 20, 1), name="output")
    x = tf.nn.relu(tf.nn.conv2d(x, tf.constant(weights(3, 3, 1, 8), name="bias"), 2, "SAME", name="pool"))
    tf.matmul(tf.reshape(x, (tf.shape(x)[0], -1)), weights(480, 4), name="input")


def test_ends_and_weights_are_found_by_edges():
    found = edgemeter.inspect(saved(cnn))
    assert [(port.name, port.shape) for port in found.inputs] == [("output", (1, 12, 20, 1))]
    assert [(port.name, port.shape) for port in found.outputs] == [("input", (1, 4))]
    assert (found.format, found.macs, found.parameters) == ("tensorflow", 60 * 72 + 1920, 72 + 1920)
    assert edgemeter.inspect("model.pb", input_shapes={"output:0": (3, 12, 20, 1)}).macs == 3 * found.macs


def tarball(members, path="model.tgz"):
    with tarfile.open(path, "w:gz") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def test_text_tarball_and_message_read_alike():
    message, expected = graph_def(cnn), kernels_of(saved(cnn))
    Path("m.pbtxt").write_bytes(("# a comment\n" + str(message)).replace("\n", "\r\n").encode("utf-16"))
    packed = tarball({"../net/frozen.pb": message.SerializeToString(), "net/eval.pbtxt": b"node {", "._a.pb": b"x"})
    assert kernels_of("m.pbtxt") == kernels_of(packed) == kernels_of(message) == expected
    assert sorted(os.listdir()) == ["m.pbtxt", "model.pb", "model.tgz"]


def test_bad_tarballs(cli, monkeypatch):
    data = graph_def(cnn).SerializeToString()
    assert "several models (a.pb, b.pb)" in cli("inspect", tarball({"a.pb": data, "b.pb": data})).error
    assert "holds no model" in cli("inspect", tarball({"notes.txt": b"x"})).error
    Path("cut.tgz").write_bytes(Path(tarball({"a.pb": data})).read_bytes()[:3000])
    assert "cut short" in cli("inspect", "cut.tgz").error
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 100)
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 100)
    assert "past the limit" in cli("inspect", "model.tgz").error


def test_a_training_metagraph_is_cut_to_its_model():
    with tf.Graph().as_default():
        x, labels = v1.placeholder(tf.float32, (None, 6), name="a"), v1.placeholder(tf.float32, (None, 3), name="b")
        hidden = tf.nn.relu(x @ v1.get_variable("w", (6, 5)))
        logits = tf.matmul(hidden, v1.get_variable("v", (5, 3)), name="c")
        loss = tf.reduce_mean(tf.square(logits - labels))
        v1.summary.scalar("loss", loss)
        v1.train.AdamOptimizer().minimize(loss)
        v1.train.Saver().export_meta_graph("model.meta")
    found = edgemeter.inspect("model.meta")
    assert ([p.name for p in found.inputs], [p.name for p in found.outputs], found.macs) == (["a"], ["c"], 45)


@contextlib.contextmanager
def old_control_flow():
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("style", [old_control_flow, contextlib.nullcontext])
def test_a_training_switch_with_a_default_drops_its_branch(style):
    def build():
        x, training = v1.placeholder(tf.float32, (1, 8)), v1.placeholder_with_default(False, ())
        tf.cond(training, lambda: x @ weights(8, 8) @ weights(8, 2), lambda: x @ weights(8, 2))

    with style():
        assert edgemeter.inspect(saved(build)).macs == 16


def loop():
    x = v1.placeholder(tf.float32, (4, 8))
    _, y = tf.while_loop(
        lambda i, _: i < 23, lambda i, y: (i + 2, y @ weights(8, 8)), (tf.constant(3), x @ weights(8, 8))
    )
    tf.nn.relu(y)


def test_a_counted_loop_is_priced_for_each_turn():
    assert edgemeter.inspect(saved(loop)).macs == 11 * 256


def test_an_old_loop_is_named_and_can_be_given_a_cost():
    with old_control_flow():
        path = saved(loop)
    assert "While" in edgemeter.predict(path, PHONE).unsupported
    assert edgemeter.predict(path, PHONE, op_costs={"while": 7, "relu": 0}).latency_ms == pytest.approx(7, abs=0.5)


def test_nothing_in_a_graph_is_run():
    def build():
        with tf.control_dependencies([tf.io.write_file("written", "x")]):
            tf.nn.relu(v1.placeholder(tf.float32, (1, 8)) @ weights(8, 8))

    assert edgemeter.inspect(saved(build)).macs == 64
    assert not os.path.exists("written")


def test_a_shape_that_does_not_fit_names_the_op(cli):
    path = saved(lambda: tf.matmul(v1.placeholder(tf.float32, name="x"), weights(8, 8), name="product"))
    assert "rank unknown" in cli("inspect", path).error
    assert "'product'" in cli("inspect", path, "--input-shape", "x=1,7").error


def test_mutated_graphs_give_a_result_or_an_error():
    def build():
        x = tf.nn.conv2d(v1.placeholder(tf.float32, (1, 6, 6, 1)), weights(1, 1, 1, 2), 1, "SAME")
        tf.reduce_mean(tf.concat([tf.nn.max_pool(x, 2, 2, "VALID")] * 2, 3), (1, 2))

    original, draw, answered = Path(saved(build)).read_bytes(), random.Random(0), 0
    predictor = edgemeter.Predictor.load(PHONE)
    for _ in range(400):
        data = bytearray(original)
        data[draw.randrange(len(data))] = draw.choice((0, 1, 255, draw.randrange(256)))
        Path("mutant").write_bytes(data)
        with refusal_allowed():
            assert 0 < predictor.predict("mutant").latency_ms < float("inf")
            answered += 1
    assert 0 < answered < 400


def small_keras():
    image = keras.Input((32, 32, 3), name="image")
    x = layers.Conv2D(8, 3, 2, use_bias=False)(layers.ZeroPadding2D(((0, 1), (0, 1)))(image))
    x = layers.Activation("hard_swish")(layers.BatchNormalization()(x))
    y = layers.ReLU(6)(layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same", dilation_rate=2)(x)))
    x = layers.ReLU()(layers.BatchNormalization()(layers.Concatenate()([x, layers.Add()([x, y])])))
    x = layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(layers.Conv2D(8, 1, activation="silu")(x)))
    model = keras.Model(image, layers.Dense(5, activation="softmax")(x))
    for weight in model.weights:
        weight.assign(weight + 0.01)
    return model


def test_keras_in_every_form_has_the_kernels_that_the_converter_makes():
    model = small_keras()
    model.save("m.keras")
    model.save("m.h5")
    model.export("saved", input_signature=[tf.TensorSpec((1, 32, 32, 3))], verbose=False)
    Path("m.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model("saved").convert())
    os.rename("m.h5", "renamed")
    expected = kernels_of("m.tflite")
    for form in (model, "m.keras", "renamed", "saved", "saved/saved_model.pb"):
        assert kernels_of(form) == expected, form


def test_a_keras_lstm_runs_once_for_each_step():
    model = keras.Sequential([keras.Input((7, 4)), layers.LSTM(8, return_sequences=True), layers.Dense(2)])
    assert edgemeter.inspect(model).macs == 7 * (32 * (4 + 8) + 16)
    assert not edgemeter.predict(model, PHONE).unsupported


@pytest.mark.parametrize("path", ["m.keras", "m.h5"])
def test_code_in_a_keras_file_is_refused(cli, path):
    keras.Sequential([keras.Input((4,)), layers.Lambda(lambda x: x * 2)]).save(path)
    assert "Python code, which is never run" in cli("inspect", path).error


def test_signatures_of_a_saved_model(cli):
    module = tf.Module()
    module.w = tf.Variable(weights(8, 8))
    spec = [tf.TensorSpec((None, 8), name="rows")]
    once, twice = (
        tf.function(f, input_signature=spec) for f in (lambda x: x @ module.w, lambda x: x @ module.w @ module.w)
    )
    tf.saved_model.save(module, "saved", {"once": once, "twice": twice})
    first = edgemeter.inspect("saved")
    assert (first.signatures, first.macs, first.inputs[0].name) == (("once", "twice"), 64, "rows")
    assert edgemeter.inspect("saved", signature="twice").macs == 128
    assert "once, twice" in cli("inspect", "saved", "--signature", "thrice").error
    assert edgemeter.measure("saved", signature="twice", duration=0.02).macs == 128


def test_a_missing_extra_names_its_install_command(cli, monkeypatch):
    path = saved(cnn)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert 'pip install ".[tensorflow]"' in cli("inspect", path).error


REAL = {
    "cifar_frozen.pb": ({}, ["Output"], 849_056),
    "cifar_savedmodel": ({}, ["Output"], 849_056),
    "control_flow_v1.pbtxt": ({}, ["cond/Merge"], 4),
    "detext_tiny_bert_savedmodel": (
        dict.fromkeys(("input_mask", "input_type_ids", "input_word_ids"), (1, 8)),
        None,
        None,
    ),
    "fake_quant_per_channel.pbtxt": ({}, ["output"], 186 * 256),
    "fsrcnn_x2.pb": ({"": (1, 128, 128, 1)}, ["NCHW_output"], None),
    "guesslang_savedmodel": ({}, ["classes", "scores"], None),
    "half_plus_two_pbtxt_savedmodel": ({}, ["y"], 0),
    "kws_lstm_s.pb": ({}, ["labels_softmax"], None),
    "mlperf_kws_savedmodel": ({}, ["dense"], 2_656_768),
    "mtcnn.pb": ({"input": (120, 160, 3), "min_size": (), "factor": ()}, ["prob", "landmarks", "box"], None),
    "regression_checkpoint": ({"": (1,)}, ["pred"], 0),
    "static_hashtable_savedmodel": ({}, ["output_0"], 0),
    "taxi_vocab_tf1_savedmodel": ({}, ["classes", "scores"], None),
    "taxi_vocab_tf2_savedmodel": ({}, None, 0),
}


@needs_shared
@pytest.mark.parametrize("name", REAL)
def test_real_models(name):
    shapes, outputs, macs = REAL[name]
    found = edgemeter.inspect(SHARED / "tf" / name, input_shapes=shapes)
    assert found.ops and found.inputs
    if name != "static_hashtable_savedmodel":  # which has only a lookup
        assert edgemeter.predict(SHARED / "tf" / name, PHONE, input_shapes=shapes).latency_ms > 0
    assert outputs in (None, [port.name for port in found.outputs])
    assert macs in (None, found.macs)
    assert all(port.shape is not None for port in found.inputs)
