"""Edits of a Graph, and the files that are written from them."""

import random
from pathlib import Path

import numpy as np
import pytest
from helpers import LITERT, ONNXRUNTIME_2, built, node, onnx_file, random_candidate, weights

import edgemeter
from edgemeter.editing.editor import Edit, Editor
from edgemeter.graph.verify import verify
from edgemeter.prepare.onnx.edited import edited_onnx
from edgemeter.prepare.running import Runner
from edgemeter.prepare.tflite.edited import edited_tflite


def written(path, edit):
    """The edited Graph, its file read back, and what that gives for ones."""
    graph = edgemeter.load(path)
    verify(edited := Editor(graph).apply(edit))
    Path(new := f"edited.{graph.format}").write_bytes(
        (edited_onnx if graph.format == "onnx" else edited_tflite)(graph, edited)
    )
    with Runner(read := edgemeter.load(new)) as run:
        return edited, read, run([np.ones(each.dims, each.dtype) for each in read.inputs])


@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_edits_runs_and_is_predicted_as_its_file(seed, suffix):
    edgemeter.convert(random_candidate(seed), path := f"model.{suffix}")
    draw, editor = random.Random(seed), Editor(edgemeter.load(path))
    lengths = tuple(each - 8 for each in editor.lengths)
    edit = Edit(lengths, draw.choice((0.5, 0.75)), dropped=tuple(editor.blocks)[:1], relu=draw.random() < 0.5)
    edited, read, outputs = written(path, edit)
    assert [each.shape for each in outputs] == [(1, 10)] and np.isfinite(outputs[0]).all()
    assert edgemeter.inspect(read).macs < 0.6 * edgemeter.inspect(path).macs
    ours, theirs = (edgemeter.predict(x, LITERT if suffix == "tflite" else ONNXRUNTIME_2) for x in (edited, read))
    assert ours.latency_ms == pytest.approx(theirs.latency_ms, rel=0.01)


def attention_file():
    """Four heads of 16, with a token for the class and a table of positions."""
    steps = [
        ("Concat", ["class", "x"], {"axis": 1}),
        ("Add", ["", "positions"], {}),
        ("MatMul", ["", "qkv"], {}),
        ("Reshape", ["", "by_head"], {}),
        ("Transpose", [""], {"perm": [2, 0, 3, 1, 4]}),
    ]
    nodes = [node(op, [x or f"t{i - 1}" for x in read], [f"t{i}"], **more) for i, (op, read, more) in enumerate(steps)]
    nodes += [node("Gather", ["t4", f"at{i}"], [name]) for i, name in enumerate("qkv")]
    nodes += [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["scores"]),
        node("Softmax", ["scores"], ["shares"]),
        node("MatMul", ["shares", "v"], ["mixed"]),
        node("Transpose", ["mixed"], ["by_token"], perm=[0, 2, 1, 3]),
        node("Reshape", ["by_token", "merged"], ["heads"]),
        node("MatMul", ["heads", "out"], ["all"]),
        node("Slice", ["all", "one", "end", "one"], ["y"]),
    ]
    constants = {"class": weights(1, 1, 64), "positions": weights(1, 65, 64), "qkv": weights(64, 192)}
    constants |= {"out": weights(64, 64), "by_head": [1, 65, 3, 4, 16], "merged": [1, 65, 64], "one": [1], "end": [65]}
    return onnx_file(nodes, {"x": [1, 64, 64]}, constants=constants | {f"at{i}": np.int64(i) for i in range(3)})


def test_a_transformer_keeps_its_heads_and_its_ends_where_sizes_coincide():
    _, read, (y,) = written(attention_file(), Edit(lengths=(40,), width=0.5))
    shapes = {each.name: each.shape for op in read.nodes for each in op.outputs}
    assert (y.shape, shapes["q"], shapes["scores"]) == ((1, 40, 64), (1, 4, 41, 8), (1, 4, 41, 41))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_dropped_block_leaves_the_rest_as_it_was(precision):
    def build(net):
        x = net.conv(net.input(net.image(8, (16, 16))), 16, 3)
        net.conv(net.op("add", [x, net.conv(net.conv(x, 32), 16)]), 4)

    editor = Editor(edgemeter.load(path := built("tflite", build, precision)))
    _, read, _ = written(path, Edit(dropped=tuple(editor.blocks)))
    assert [each.outputs[0].dims[-1] for each in read.nodes] == [16, 4]


def test_a_narrower_layer_keeps_its_first_channels():
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("Relu", ["h"], ["r"]), node("MatMul", ["r", "b"], ["y"])]
    a, b = weights(8, 32), weights(32, 4)
    *_, (y,) = written(onnx_file(nodes, {"x": [1, 8]}, constants={"a": a, "b": b}), Edit(width=0.5))
    assert y == pytest.approx(np.maximum(np.ones((1, 8)) @ a[:, :16], 0) @ b[:16], abs=1e-5)


def test_an_op_that_is_not_understood_keeps_its_sizes():
    nodes = [node("Conv", ["x", "w"], ["h"]), node("TopK", ["h", "k"], ["y", "where"], axis=1)]
    path = onnx_file(nodes, {"x": [1, 3, 32, 32]}, constants={"w": weights(32, 3, 1, 1), "k": [2]})
    editor = Editor(edgemeter.load(path))
    assert editor.apply(Edit(width=0.5)) is None and editor.apply(Edit(lengths=(16, 16))) is None
