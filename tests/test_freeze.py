import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, needs_shared
from tf_models import checkpointed, keras, noise, old_cond, plain_run, read, saved, tf, v1

import edgemeter
from edgemeter import EdgemeterError, graphdef

WORDS = ["a", "b", "c", "d", "e"]


def doubled(table):
    tf.multiply(table.lookup(v1.placeholder(tf.string, [None], name="words")), 2, name="result")


def static_table():
    v1.get_variable("unused", ())
    contents = tf.lookup.KeyValueTensorInitializer(WORDS[:4], tf.constant([1, 2, 3, 4], tf.int64))
    doubled(v1.lookup.StaticHashTable(contents, -1))


def file_table():
    v1.get_variable("unused", ())
    Path("vocabulary.txt").write_text("zero\na\nb\nc\nd\n")
    contents = tf.lookup.TextFileInitializer(os.path.abspath("vocabulary.txt"), tf.string, -2, tf.int64, -1)
    doubled(v1.lookup.StaticHashTable(contents, -1))


def mutable_table():
    doubled(table := tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1, name="learned"))
    return table.insert(WORDS[:4], tf.constant([1, 2, 3, 4], tf.int64))


def dense_table():
    doubled(table := tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "", "$", 8, name="learned"))
    return table.insert(WORDS[:4], tf.constant([1, 2, 3, 4], tf.int64))


@pytest.mark.parametrize("build", [static_table, file_table, mutable_table, dense_table])
@pytest.mark.parametrize("model", ["train", "graph.pbtxt --checkpoint train"])
def test_a_table_works_from_the_frozen_file_alone(cli, build, model):
    checkpointed(build)
    result = cli("freeze", *model.split(), "-o", "frozen.pb", "--meta-graph", "frozen.meta")
    assert not result.err
    shutil.rmtree("train")
    Path("vocabulary.txt").unlink(missing_ok=True)
    assert plain_run("frozen.pb", {"words": WORDS}, "result").tolist() == [2, 4, 6, 8, -2]
    assert "initializer  init_all_tables" in result.out
    assert "the outputs are the same," in result.out
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph("frozen.meta")
        for _ in range(2):
            session.run([v1.tables_initializer(), "init_all_tables"])
            assert session.run("result:0", {"words:0": ["d", "z"]}).tolist() == [8, -2]
        assert len(v1.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)) == 1
    (ran,) = cli("graph", "run", "frozen.pb", "--json", *(f"--input=words={word}" for word in WORDS)).records
    assert ran["outputs"][0]["values"] == [2, 4, 6, 8, -2]


def test_a_vocabulary_is_found_beside_the_model_or_named(cli):
    checkpointed(file_table)
    os.rename("vocabulary.txt", "moved.txt")
    assert "vocabulary.txt is missing. Put it beside the model" in cli("freeze", "train", "-o", "frozen.pb").error
    os.rename("moved.txt", "train/vocabulary.txt")
    assert "overwrite an input" in cli("freeze", "train", "-o", "train/vocabulary.txt").error
    assert "overwrite an input" in cli("freeze", "train", "-o", "train/model.index").error
    edgemeter.freeze("train/model", "frozen.pb")
    assert plain_run("frozen.pb", {"words": ["b"]}, "result") == [4]


def test_a_saved_model_with_a_table_an_embedding_and_a_loop_in_a_tarball():
    Path("words.txt").write_text("red\ngreen\nblue\n")

    class Model(tf.Module):
        def __init__(self):
            self.table = tf.lookup.StaticHashTable(
                tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1), 3
            )
            self.rows = tf.Variable(noise(4, 5))

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "words")], autograph=False)
        def serve(self, words):
            ids = self.table.lookup(words)
            _, total = tf.while_loop(
                lambda i, _: i < tf.size(ids), lambda i, t: (i + 1, t + tf.gather(self.rows, ids[i])), (0, tf.zeros(5))
            )
            return {"ids": ids, "total": total}

    tf.saved_model.save(model := Model(), "model", signatures=model.serve)
    with tarfile.open("model.tgz", "w:gz") as archive:
        archive.add("model")
    found = edgemeter.freeze("model.tgz", "frozen.pb")
    assert [port.name for port in found.outputs] == ["ids", "total"]
    ids, total = plain_run("frozen.pb", {found.inputs[0].name: ["blue", "mauve"]}, "ids", "total")
    assert ids.tolist() == [2, 3]
    np.testing.assert_allclose(total, noise(4, 5)[2:].sum(0), 1e-6)


def normalized(x, training, resource):
    gamma, beta, mean, variance = (
        v1.get_variable(name, initializer=np.full(2, value, np.float32), use_resource=resource)
        for name, value in (("gamma", 2), ("beta", 1), ("mean", 3), ("variance", 4))
    )

    def in_training():
        y, batch_mean, batch_variance = v1.nn.fused_batch_norm(x, gamma, beta, epsilon=1e-4)
        updates = [
            v1.assign_sub(old, 0.1 * (old - new)) for old, new in ((mean, batch_mean), (variance, batch_variance))
        ]
        with tf.control_dependencies(updates):
            return v1.nn.dropout(
                tf.identity(y), rate=v1.placeholder(tf.float32, (), "rate") if training is True else 0.5
            )

    def in_use():
        return v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, 1e-4, is_training=False)[0]

    return in_training, in_use


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("switch", ["old", "new", "inverted", "variable", "none"])
def test_training_is_resolved_to_inference(switch, resource):
    if switch == "new" and not resource:
        pytest.skip("TensorFlow 2's conditions can't update reference variables")

    def build():
        x = v1.placeholder(tf.float32, (1, 3, 3, 2), name="x")
        flag = (
            v1.placeholder_with_default(switch != "inverted", (), "flag")
            if switch != "variable"
            else v1.Variable(True, use_resource=resource)
        )
        branches = normalized(x, switch == "none", resource)[:: -1 if switch == "inverted" else 1]
        tf.identity(
            branches[0]() if switch == "none" else (tf.cond if switch == "new" else old_cond)(flag, *branches), "y"
        )

    found = edgemeter.freeze(checkpointed(build), "frozen.pb")
    assert [port.name for port in (*found.inputs, *found.outputs)] == ["x", "y"]
    assert found.check.max_difference < 1e-6
    assert {node.op for node in read("frozen.pb").node} <= {
        "Placeholder",
        "Const",
        "Identity",
        "IdentityN",
        "NoOp",
        "FusedBatchNormV3",
    }
    x = noise(1, 3, 3, 2)
    np.testing.assert_allclose(plain_run("frozen.pb", {"x": x}, "y"), x - 2, atol=1e-3)


def test_state_that_matters_is_not_frozen_away(cli):
    def streaming():
        total = v1.get_variable("total", initializer=np.zeros(8, np.float32), use_resource=True)
        y = v1.placeholder(tf.float32, [8], name="x") + total
        with tf.control_dependencies([total.assign(y)]):
            tf.identity(y, "y")

    assert "depend on state that it updates (" in cli("freeze", checkpointed(streaming), "-o", "frozen.pb").error
    assert not Path("frozen.pb").exists()


def test_what_is_missing_is_named(cli):
    checkpointed(
        lambda: tf.add(v1.placeholder(tf.float32, [2], name="x"), v1.get_variable("w", [2]), "sum") is None or None
    )
    assert "has variables (w) but no checkpoint" in cli("freeze", "graph.pbtxt", "-o", "f.pb").error
    assert "Did you mean sum" in cli("freeze", "train", "--output", "summ", "-o", "f.pb").error
    assert "no one checkpoint" in cli("freeze", "graph.pbtxt", "--checkpoint", "other", "-o", "f.pb").error
    Path("train/model.data-00000-of-00001").write_bytes(b"cut")
    assert "the checkpoint cannot be restored" in cli("freeze", "train", "-o", "f.pb").error


def test_an_input_can_be_fixed_and_inner_outputs_stay_outputs(cli):
    def build():
        logits = tf.multiply(
            v1.placeholder(tf.float32, [3], name="x"), v1.placeholder(tf.float32, [], name="heat"), "logits"
        )
        tf.nn.softmax(logits, name="scores")

    cli("freeze", saved(build), "--set", "heat=2", "--output", "logits", "--output", "scores", "-o", "frozen.pb")
    with graphdef.load("frozen.pb") as function:
        assert (function.inputs, sorted(function.outputs)) == (["x"], ["logits_output", "scores"])
        assert function.run({"x": [1, 2, 3]})["logits_output"].tolist() == [2, 4, 6]


def test_a_graph_that_touches_files_is_not_run():
    def build():
        with tf.control_dependencies([tf.io.write_file("touched", "x")]):
            tf.identity(v1.placeholder(tf.float32, [1]), "y")

    assert "never run" in edgemeter.freeze(saved(build), "frozen.pb").check.obstacle
    with pytest.raises(EdgemeterError, match="WriteFile"):
        graphdef.run("model.pb", {"": [1]})
    assert not Path("touched").exists()


def test_a_keras_model():
    layers = keras.layers
    model = keras.Sequential([keras.Input((4, 3)), layers.LSTM(5), layers.BatchNormalization(), layers.Dropout(0.5)])
    model.save("model.keras")
    found, x = edgemeter.freeze("model.keras", "frozen.pb"), noise(1, 4, 3)
    np.testing.assert_allclose(
        plain_run("frozen.pb", {found.inputs[0].name: x}, found.outputs[0].name), model(x), atol=1e-6
    )


_IN_A_NEW_PROCESS = """
import json, sys, tensorflow.compat.v1 as tf
for path, feed, words, fetches in json.loads(sys.argv[1]):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(tf.GraphDef.FromString(open(path, "rb").read()), name="")
        print(json.dumps([each.tolist() for each in session.run(fetches, {feed: words})], default=bytes.decode))
"""


@needs_shared
def test_real_tables_in_a_new_process_with_the_source_gone():
    known = (SHARED / "tf/static_hashtable_savedmodel/assets/static_hashtable_asset.txt").read_text().split()
    jobs, expected = [], []
    for name, words in (
        ("static_hashtable", [*known, "zzz"]),
        ("guesslang", ["def f(x):\n    return x", "zzz \u00e9"]),
    ):
        shutil.copytree(SHARED / f"tf/{name}_savedmodel", "source", copy_function=shutil.copyfile)
        with tf.Graph().as_default(), v1.Session() as session:
            signature = v1.saved_model.load(session, ["serve"], "source").signature_def["serving_default"]
            (feed,), fetches = (
                [each.name for each in signature.inputs.values()],
                [each.name for each in signature.outputs.values()],
            )
            results = [each.tolist() for each in session.run(fetches, {feed: words})]
        expected.append(json.loads(json.dumps(results, default=bytes.decode)))
        edgemeter.freeze("source", f"{name}.pb")
        jobs.append((f"{name}.pb", feed, words, fetches))
        shutil.rmtree("source")
    printed = subprocess.run(
        [sys.executable, "-c", _IN_A_NEW_PROCESS, json.dumps(jobs)], capture_output=True, check=True
    ).stdout
    table, language = map(json.loads, printed.splitlines())
    assert table == expected[0] == [[*range(len(known)), -1]]
    for found, wanted in zip(language, expected[1], strict=True):
        assert found == wanted if isinstance(wanted[0][0], str) else np.allclose(found, wanted, atol=1e-6)


@needs_shared
@pytest.mark.parametrize("name", ["taxi_vocab_tf1_savedmodel", "taxi_vocab_tf2_savedmodel"])
def test_a_model_that_cannot_run_is_frozen_with_a_warning(name):
    found = edgemeter.freeze(SHARED / "tf" / name, "frozen.pb")
    assert found.check.max_difference is None
    assert "not checked" in found.warnings[0]
    assert "BoostedTreesBucketize" in found.check.obstacle
    assert "2 lookup tables embedded, with 160 keys" in found.notes
