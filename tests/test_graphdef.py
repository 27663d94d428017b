import random
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from helpers import SHARED, needs_shared
from tf_models import graph_def, noise, old_cond, old_loop, plain_run, read, saved, tf, v1

import edgemeter
from edgemeter import EdgemeterError, graphdef

X = noise(2, 64, seed=1)


def network():
    x = v1.placeholder(tf.float32, (None, 64), name="x")
    with tf.name_scope("hidden"):
        hidden = tf.nn.relu(tf.matmul(x, tf.constant(noise(64, 80), name="kernel"), name="product"), "act")
    tf.matmul(
        tf.identity(hidden, "between"), tf.constant(noise(80, 60) * (noise(80, 60, seed=2) > 0), name="head"), name="y"
    )


def tangled():
    """With a colocation, a control input, a second port, a loop, an assertion and a function."""
    x = v1.placeholder(tf.float32, (2, 64), name="x")
    halves = tf.split(x, 2, name="secret_split")
    with v1.colocate_with(halves[0].op), tf.control_dependencies([v1.assert_less(halves[0], 1e9, name="secret_check")]):
        start = tf.negative(halves[1], "secret_start")
    _, looped = old_loop(lambda i, _: i < 3, lambda i, v: (i + 1, tf.tanh(v * noise(64), "secret_step")), (0, start))

    @tf.function(autograph=False)
    def secret_function(secret_argument):
        return tf.cond(tf.reduce_sum(secret_argument) > 0, lambda: secret_argument * 2, lambda: secret_argument - 1)

    tf.identity(secret_function(looped), "y")


def field(number, payload):
    """One length-delimited protobuf field."""
    size, head = len(payload), [number << 3 | 2]
    while size > 127:
        head, size = [*head, size & 127 | 128], size >> 7
    return bytes([*head, size]) + payload


def graph_item(path="item.pb"):
    """Written field by field, from AutoDist's numbers."""
    with tf.Graph().as_default() as graph:
        weight = v1.get_variable("secret_weight", [64, 1], use_resource=True)
        y = tf.matmul(v1.placeholder(tf.float32, (None, 64), name="x"), weight, name="y")
        loss = tf.reduce_mean(tf.square(y - v1.placeholder(tf.float32, (None, 1), name="labels")))
        optimizer = v1.train.GradientDescentOptimizer(0.1)
        optimizer.apply_gradients(pairs := optimizer.compute_gradients(loss))
        v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0, name="secret_table")
        saver, (fill,) = v1.train.Saver(), v1.get_collection("table_initializer")
        protos = weight.to_proto(), saver.to_proto()

    def packed(message):
        return field(1, f"type.googleapis.com/{message.DESCRIPTOR.full_name}".encode()) + field(
            2, message.SerializeToString()
        )

    info = field(1, packed(protos[0])) + field(2, fill.name.encode()) + field(3, packed(protos[1]))
    pair = field(1, pairs[0][0].name.encode()) + field(2, b"secret_weight:0")
    Path(path).write_bytes(field(1, packed(graph.as_graph_def())) + field(2, pair) + field(3, info))
    return path


def test_list_and_run_in_every_form(cli):
    graph = graph_def(network)
    Path("text.pbtxt").write_text(text_format.MessageToString(graph))
    Path("model.meta").write_bytes(v1.MetaGraphDef(graph_def=graph).SerializeToString())
    with tarfile.open("both.tgz", "w:gz") as archive:
        archive.add(saved(network), "in/one.pb")
        archive.add(saved(tangled, "other.pb"), "in/two.pb")
    np.save("x.npy", X)
    for model in ("model.pb", "text.pbtxt", "model.meta", "both.tgz:one.pb"):
        (listed,) = cli("graph", "list", model, "--json").records
        assert [(port["name"], port["shape"]) for port in listed["inputs"]] == [("x", [None, 64])]
        assert ([port["name"] for port in listed["outputs"]], len(listed["nodes"])) == (["y"], 7)
        assert "y: float32 [2, 60]" in cli("graph", "run", model, "--input", "x.npy", "-o", "out.npz").out
        assert np.array_equal(np.load("out.npz")["y"], plain_run(graph, {"x": X}, "y"))
    assert "several models" in cli("graph", "list", "both.tgz").error
    with graphdef.load(graph, inputs=["between"], outputs=["y"]) as head:
        assert not head(np.zeros((1, 80))).any()
    assert "no value is given for x" in cli("graph", "run", "model.pb").error
    assert "is not input x's [N, 64]" in cli("graph", "run", "model.pb", "--input", "x=1,2").error


def test_a_graph_item_keeps_its_parts():
    before = graphdef.list_nodes(graph_item())
    assert (before.format, before.variables, before.savers) == (
        "GraphItem",
        ("secret_weight:0",),
        ("save/restore_all",),
    )
    assert (list(before.gradients.values()), [port.name for port in before.outputs]) == (["secret_weight:0"], ["y"])
    found = graphdef.obfuscate("item.pb", "hidden.pb", "names.txt")
    after, names = (
        graphdef.list_nodes("hidden.pb"),
        dict(line.split(":") for line in Path("names.txt").read_text().split()),
    )
    assert (found.check.max_difference, after.format) == (0, "GraphItem")
    assert b"secret" not in Path("hidden.pb").read_bytes()
    assert after.variables == tuple(after.gradients.values()) == (names["secret_weight"] + ":0",)
    assert (after.savers, after.table_initializers) == (
        (names["save/restore_all"],),
        (names[before.table_initializers[0]],),
    )
    graphdef.rewrite("item.pb", "same.pbtxt")
    assert graphdef.diff("item.pb", "same.pbtxt") == []
    graphdef.rewrite("item.pb", "pruned.pb", outputs=["y"])
    pruned = graphdef.list_nodes("pruned.pb")
    assert (pruned.variables, pruned.savers, pruned.gradients) == (("secret_weight:0",), (), {})


def mutate(graph, draw):
    node = draw.choice([*graph.node, *(node for function in graph.library.function for node in function.node_def)])
    change = draw.randrange(12)
    if change < 3:
        for listed in (graph.node, graph.library.function, *(function.node_def for function in graph.library.function)):
            entries = [type(each).FromString(each.SerializeToString()) for each in listed]
            draw.shuffle(entries)
            del listed[:]
            listed.extend(entries)
    elif change == 3:
        node.device = draw.choice(("", "/cpu:0"))
    elif change == 4:
        node.input[:] = node.input[::-1]
    elif change == 5:
        graph.node[0].attr["_value"].f = draw.choice((0.0, -0.0, float("nan"), 1.5))
    elif change == 6:
        graph.versions.min_consumer += draw.randrange(2)
    elif change == 7:
        graph.node.append(draw.choice(graph.node[:2]))
    elif change == 8:
        graph.node[0].attr["_values"].tensor.double_val[:] = [draw.choice((0.0, -0.0, float("nan")))]
    elif change == 9:
        graph.node[0].experimental_debug_info.SetInParent()
    elif change == 10:
        graph.node[0].attr["_packed"].tensor.tensor_content = struct.pack("f", draw.choice((0.0, -0.0, float("nan"))))
    else:
        graph.node[0].attr["_either"].CopyFrom(v1.AttrValue(**draw.choice(({"i": 0}, {"b": False}, {"list": {}}, {}))))


def test_diff_agrees_with_tensorflow():
    base, draw, answers = graph_def(tangled).SerializeToString(), random.Random(0), []
    for _ in range(300):
        a = v1.GraphDef.FromString(base)
        for _ in range(draw.randrange(4)):
            mutate(a, draw)
        b = v1.GraphDef.FromString(a.SerializeToString())
        for _ in range(draw.randrange(3)):
            mutate(b, draw)
        for nan_equal in (False, True):
            answers.append(tf.__internal__.graph_util.graph_defs_equal(a, b, nan_equal))
            assert (not graphdef.diff(a, b, nan_equal=nan_equal)) == answers[-1]
    assert 0.3 < np.mean(answers) < 0.7
    assert answers[::2] != answers[1::2]


def test_diff_prints_and_exits_as_diff_does(cli):
    changed = read(saved(network))
    changed.node[1].attr["value"].tensor.CopyFrom(
        tf.make_tensor_proto(noise(64, 80) + np.eye(64, 80, dtype=np.float32))
    )
    changed.node[3].op, changed.node[4].name = "Relu6", "other"
    Path("changed.pb").write_bytes(changed.SerializeToString())
    assert cli("graph", "diff", "model.pb", "model.pb") == (0, "", "")
    result = cli("graph", "diff", "model.pb", "changed.pb")
    assert (result.status, result.out.splitlines()) == (
        1,
        [
            "- node between: Identity",
            "~ node hidden/act op: 'Relu' -> 'Relu6'",
            "~ node hidden/kernel attr value tensor: 64 of 5,120 values differ, by up to 1",
            "+ node other: Identity",
        ],
    )
    assert cli("graph", "diff", "model.pb", "absent.pb").status == 2


def across_devices(control_flow):
    with tf.device("/cpu:0"):
        x = v1.placeholder(tf.float32, (2, 64), name="x")
        halves, first = tf.split(x, 2), tf.exp(x)
    with tf.device("/cpu:1"), tf.control_dependencies([first]):
        far = tf.function(lambda v: tf.sin(v) * 2, autograph=False)(halves[1])

    def there(value):
        with tf.device("/cpu:1"):
            return tf.tanh(value + far)

    with tf.device("/cpu:0"):
        y = far + halves[0]
        if control_flow:
            y = old_loop(lambda i, _: i < 3, lambda i, v: (i + 1, there(v * 2)), (0, y))[1]
            y = old_cond(tf.reduce_sum(x) > 0, lambda: there(y), lambda: -y)
        tf.identity(y, "y")


def partitions(build, optimized):
    settings = v1.ConfigProto(device_count={"CPU": 2})
    settings.graph_options.rewrite_options.disable_meta_optimizer = not optimized
    with tf.Graph().as_default(), v1.Session(config=settings) as session:
        build()
        told = v1.RunMetadata()
        expected = session.run("y:0", {"x:0": X}, v1.RunOptions(output_partition_graphs=True), told)
        told.partition_graphs[-1].library.CopyFrom(session.graph_def.library)  # which TensorFlow leaves out here
    for index, part in enumerate(told.partition_graphs):
        Path(f"part{index}.pb").write_bytes(part.SerializeToString())
    return expected


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("control_flow", [False, True])
def test_tensorflows_own_partitions_merge(cli, control_flow, optimized):
    expected = partitions(lambda: across_devices(control_flow), optimized)
    assert any(node.op == "_Recv" for node in read("part1.pb").node)
    (found,) = cli(
        "graph", "merge", "part0.pb", "part1.pb", "-o", "whole.pb", "--input-shape", "x=2,64", "--json"
    ).records
    assert found["warnings"] == []
    assert found["check"]["max_difference"] < 1e-6
    assert not [node for node in read("whole.pb").node if node.op in ("_Send", "_Recv", "_Arg", "_Retval")]
    np.testing.assert_allclose(plain_run("whole.pb", {"x": X}, "y"), expected, atol=1e-6)
    assert "unmatched" in cli("graph", "merge", "part1.pb", "-o", "half.pb").error


def test_merge_keeps_ports_control_edges_and_every_library():
    def end(name, op, channel, *inputs):
        attrs = {"tensor_name": {"s": channel}, "T" if "Send" in op else "tensor_type": {"type": 1}}
        return v1.NodeDef(name=name, op=op, input=inputs, attr=attrs)

    a = v1.GraphDef(
        node=[{"name": "split", "op": "Pair"}, {"name": "first", "op": "NoOp"}],
        library={"function": [{"signature": {"name": "f"}}]},
    )
    a.node.extend([end("s1", "_Send", b"one", "split:1"), end("s2", "_HostSend", b"two", "split", "^first")])
    b = v1.GraphDef(
        node=[end("r1", "_Recv", b"one"), end("r2", "_HostRecv", b"two")],
        library={"function": [{"signature": {"name": "g"}}]},
    )
    b.node.add(name="use", op="Use", input=["r1:0", "^r2"])
    assert graphdef.merge([a, b], "whole.pb").check.obstacle
    whole = read("whole.pb")
    assert {node.name: list(node.input) for node in whole.node if node.input} == {
        "r2": ["split", "^first"],
        "use": ["split:1", "^r2"],
    }
    assert [function.signature.name for function in whole.library.function] == ["f", "g"]
    b.library.function.add(signature={"name": "f", "is_stateful": True})
    with pytest.raises(EdgemeterError, match="function f is not the one"):
        graphdef.merge([a, b], "whole.pb")


def texts_in(message):
    """All the text of a message, besides op types and attribute keys."""
    for descriptor, value in message.ListFields():
        for each in value.values() if hasattr(value, "values") else value if hasattr(value, "append") else [value]:
            if hasattr(each, "ListFields"):
                yield from texts_in(each)
            elif isinstance(each, str | bytes) and descriptor.name not in ("op", "tensor_content"):
                yield each if isinstance(each, str) else each.decode(errors="replace")
        yield from value if descriptor.name in ("ret", "control_ret") else ()


def test_obfuscation_leaves_no_name_and_changes_no_output(cli):
    result = cli(
        "graph",
        "obfuscate",
        saved(tangled),
        "-o",
        "hidden.pb",
        "--mapping",
        "names.txt",
        "--keep",
        "y:a",
        "--keep",
        "secret_start",
    )
    assert (result.status, result.err) == (0, "")
    assert [text for text in texts_in(read("hidden.pb")) if "secret" in text.replace("secret_start", "")] == []
    assert np.array_equal(plain_run("hidden.pb", {"x": X}, "a"), plain_run("model.pb", {"x": X}, "y"))
    names = dict(line.split(":") for line in Path("names.txt").read_text().split())
    assert [names[node.name] for node in read("model.pb").node] == [node.name for node in read("hidden.pb").node]
    assert len(set(names.values())) == len(names)
    assert cli("graph", "obfuscate", "model.pb", "-o", "h.pb", "--mapping", "n.txt", "--keep", "y:x").status == 2


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_survive_a_chain_of_rewrites(seed):
    draw = random.Random(seed)

    def build():
        made = [v1.placeholder(tf.float32, (2, 64), name="x")]
        for _ in range(12):
            a, b = draw.choice(made), draw.choice(made)
            steps = [
                lambda: tf.tanh(a + b, name=draw.choice(("a", "b", "a/b", "x.1", "x"))),  # noqa: B023
                lambda: tf.concat(tf.split(a, 2)[::-1], 0),  # noqa: B023
                lambda: tf.matmul(a, np.eye(64, dtype=np.float32) / 2),  # noqa: B023
                lambda: old_loop(lambda i, _: i < 2, lambda i, v: (i + 1, v * b), (0, a))[1],  # noqa: B023
            ]
            with tf.device(f"/cpu:{draw.randrange(2)}"), tf.control_dependencies(draw.sample(made, 1)):
                made.append(draw.choice(steps)())
        tf.add_n(made, "y")

    expected = partitions(build, False)
    graphdef.merge(sorted(map(str, Path().glob("part*.pb"))), "1.pb", input_shapes={"x": (2, 64)})
    graphdef.quantize("1.pb", "2.pb", input_shapes={"x": (2, 64)}, outputs=["y"])
    graphdef.obfuscate("2.pb", "3.pb", "names.txt", input_shapes={"x": (2, 64)})
    assert graphdef.dequantize("3.pb", "4.pb", input_shapes={"x": (2, 64)}).check.max_difference == 0
    np.testing.assert_allclose(plain_run("4.pb", {"x": X}, "y"), expected, 1e-5, 1e-5)


# Settings at which mtcnn finds boxes in noise.
_MTCNN = {"input": abs(noise(48, 48, 3)) * 80, "min_size": 20, "thresholds": [0, 0, 0], "factor": 0.7}
_RUN = sorted(path.name for path in (SHARED / "tf").glob("*") if not path.name.startswith("taxi"))


@needs_shared
@pytest.mark.parametrize("name", _RUN)
def test_every_real_model_freezes_and_obfuscates(name):
    inputs = _MTCNN if name == "mtcnn.pb" else {}
    frozen = edgemeter.freeze(SHARED / "tf" / name, "frozen.pb", inputs=inputs)
    hidden = graphdef.obfuscate("frozen.pb", "hidden.pb", "names.txt", inputs=inputs)
    assert frozen.check.max_difference < 1e-6
    assert (hidden.check.max_difference, hidden.warnings) == (0, ())
    assert {port.name for port in hidden.outputs} == {port.name for port in frozen.outputs}
    old, public = read("frozen.pb"), [port.name for port in (*hidden.inputs, *hidden.outputs)] + ["init_all_tables"]
    nodes = [*old.node, *(node for function in old.library.function for node in function.node_def)]
    names = {node.name for node in nodes} | {function.signature.name for function in old.library.function}
    text = "\n".join(texts_in(read("hidden.pb")))
    for kept in sorted(public, key=len, reverse=True):
        text = text.replace(kept, "") if len(kept) > 3 else text
    assert [each for each in names if len(each) > 3 and each in text] == []


def test_rewrite_by_flags(cli):
    def rewrite(*flags):
        return cli("graph", "rewrite", "model.pb", "-o", "new.pb", *flags)

    saved(network)
    assert "between has the dangling input 'hidden/act'" in rewrite("--remove", "hidden").error
    assert "output y of the result differs" in rewrite("--replace", "hidden/act=Relu6").error
    assert not Path("new.pb").exists()
    assert (
        rewrite(
            "--replace",
            "hidden/act=LeakyRelu,alpha=0",
            "--bypass",
            "between",
            "--text",
            "new.pbtxt",
            "--tensorboard",
            "logs",
        ).status
        == 0
    )
    assert [node.op for node in read("new.pb").node][3:] == ["LeakyRelu", "Const", "MatMul"]
    assert graphdef.diff("new.pb", "new.pbtxt") == []
    events = list(v1.train.summary_iterator(str(next(Path("logs").iterdir()))))
    assert graphdef.diff("new.pb", v1.GraphDef.FromString(events[1].graph_def)) == []
    (cut,) = rewrite("--replace", "between=Placeholder", "--output", "y", "--json").records
    assert (cut["inputs"][0]["shape"], cut["check"]["max_difference"], len(read("new.pb").node)) == ([None, 80], 0, 3)
    assert (
        rewrite(
            "--rewire", "between=hidden/product", "--remove", "between", "--output", "y", "--tolerance", "inf"
        ).status
        == 0
    )
    assert "hidden/act" not in {node.name for node in read("new.pb").node}
    assert rewrite("--replace", "between").status == 2


def test_a_preprocessor_makes_a_plugin_that_reaches_onnx(cli):
    import onnx

    Path("config.py").write_text(
        "def preprocess(graph):\n"
        "    print(graph.outputs)\n"
        "    graph.bypass(graph.find(op='Identity'))\n"
        "    graph.collapse('hidden', 'Dense_TRT', 'fused', units=80, scales=[0.5, 1], mode='fast')\n"
    )
    (found,) = cli("graph", "rewrite", saved(network), "-p", "config.py", "-o", "plugin.pb", "--json").records
    assert "cannot run the plugin Dense_TRT" in found["warnings"][0]
    assert "was not checked" in edgemeter.convert("plugin.pb", "plugin.onnx").warnings[0]
    onnx.checker.check_model(model := onnx.load("plugin.onnx"))
    plugin, product = model.graph.node
    assert (plugin.op_type, plugin.domain, list(plugin.input), product.input[0]) == (
        "Dense_TRT",
        "trt.plugins",
        ["x"],
        plugin.output[0],
    )
    assert {a.name: onnx.helper.get_attribute_value(a) for a in plugin.attribute} == {
        "units": 80,
        "scales": [0.5, 1],
        "mode": b"fast",
    }
    assert [each.name for each in (*model.graph.input, *model.graph.output)] == ["x", "y"]
    Path("config.py").write_text("def preprocess(graph):\n    1 / 0\n")
    assert "ZeroDivisionError at line 2" in cli("graph", "rewrite", "model.pb", "-p", "config.py", "-o", "p.pb").error


def test_a_quantized_graph_round_trips(cli):
    found = graphdef.quantize(saved(network), "small.pb")
    assert 0 < found.check.scaled_difference < 0.03
    assert found.bytes_after < found.bytes_before / 2
    assert graphdef.list_nodes("small.pb").quantized == ("hidden/kernel", "head")
    assert edgemeter.inspect("small.pb").parameters == edgemeter.inspect("model.pb").parameters
    graphdef.dequantize("small.pb", "back.pb")
    old, new = (tf.make_ndarray(read(path).node[5].attr["value"].tensor) for path in ("model.pb", "back.pb"))
    assert not new[old == 0].any()
    assert np.sqrt(np.mean((old - new) ** 2)) < 0.05 * old.std()
    cli("graph", "quantize", "model.pb", "--skip", "hidden", "--output", "between", "-o", "part.pb")
    part = graphdef.list_nodes("part.pb")
    assert (part.quantized, part.nodes[-1].name) == ((), "between")
    assert "past the tolerance" in cli("graph", "quantize", "model.pb", "-o", "no.pb", "--tolerance", "1e-6").error


@pytest.mark.parametrize(
    "values",
    [
        np.ones(5000, np.float32),
        np.arange(5000, dtype=np.int32) * 400_001,
        np.append(noise(5000), np.float32([np.inf])),
    ],
)
def test_awkward_constants_are_kept_exactly(values):
    saved(lambda: tf.add(v1.placeholder(values.dtype, values.shape), tf.constant(values), "y"))
    assert graphdef.quantize("model.pb", "small.pb").check.max_difference == 0
    assert graphdef.list_nodes("small.pb").quantized == ("Const",)


def test_items_that_another_encoder_wrote():
    graph = graph_def(lambda: tf.add_n([v1.placeholder(tf.float32, [3], name=name) for name in "xrst"], "y"))

    def item(name, kind, body):
        return field(2, field(1, name) + b"\x10\x01" + field(3, b"\x03") + bytes([0x20, kind]) + body)

    raw = item(b"r", 0, b"\x2d" + struct.pack("<f", 10) + field(11, struct.pack("<3f", 0, 1, 2)))
    simple = item(b"s", 1, struct.pack("<BfBf", 0x2D, 100, 0x35, 50) + field(7, bytes([0, 1, 2])))
    table = item(b"t", 2, field(7, bytes([1, 1, 0])) + field(9, struct.pack("<2f", 0.25, 0.5)))
    Path("small.pb").write_bytes(field(1, graph.SerializeToString()) + raw + simple + table)
    assert graphdef.run("small.pb", {"x": [0, 0, 0]})["y"].tolist() == [10.5, 161.5, 212.25]


@needs_shared
@pytest.mark.parametrize("name", ["mtcnn.pb", "kws_lstm_s.pb"])
def test_real_graphs_with_loops_quantize(name):
    found = graphdef.quantize(
        SHARED / "tf" / name, "small.pb", inputs=_MTCNN if name == "mtcnn.pb" else {}, tolerance=float("inf")
    )
    assert found.check.max_difference > 0
    assert found.bytes_after < 0.7 * found.bytes_before


def test_fake_quantize(cli):
    differences = [
        graphdef.fake_quantize(saved(network), "rounded.pb", bits=bits).check.scaled_difference for bits in (6, 8)
    ]
    assert differences[0] > differences[1] > 0
    assert sum(node.op == "QuantizeAndDequantizeV2" for node in read("rounded.pb").node) == 4
    assert cli("graph", "fake-quantize", "model.pb", "--bits", "0", "-o", "r.pb").status == 2
