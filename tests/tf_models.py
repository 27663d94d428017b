"""TensorFlow graphs for tests, and a way to run them that shares nothing with edgemeter."""

from pathlib import Path

import numpy as np

from edgemeter.formats.extras import need

tf, keras = need("tensorflow", "tests"), need("keras", "tests")
v1 = tf.compat.v1


def graph_def(build):
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def()


def saved(build, path="model.pb"):
    Path(path).write_bytes(graph_def(build).SerializeToString())
    return path


def read(path):
    return v1.GraphDef.FromString(Path(path).read_bytes())


def plain_run(graph, feeds, *fetches):
    """In a session that runs nothing else first."""
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph if isinstance(graph, v1.GraphDef) else read(graph), name="")
        results = session.run([tensor(name) for name in fetches], {tensor(name): feeds[name] for name in feeds})
    return results[0] if len(fetches) == 1 else results


def tensor(name):
    return name if ":" in name else f"{name}:0"


def checkpointed(build, prefix="train/model"):
    """`build` may return a step to run before saving. Also writes the bare graph, as `graph.pbtxt`."""
    with tf.Graph().as_default() as graph, v1.Session() as session:
        step = build()
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        session.run([] if step is None else step)
        v1.train.Saver().save(session, prefix)
    tf.io.write_graph(graph, ".", "graph.pbtxt")
    return str(Path(prefix).parent)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def old_loop(condition, body, start):
    """With Enter, Switch and Merge."""
    v1.disable_control_flow_v2()
    try:
        return v1.while_loop(condition, body, start, name="secret_loop")
    finally:
        v1.enable_control_flow_v2()


def old_cond(flag, then, otherwise):
    v1.disable_control_flow_v2()
    try:
        return v1.cond(flag, then, otherwise)
    finally:
        v1.enable_control_flow_v2()


def mobilenet_v2(size=32, width=0.35, classes=7):
    """In TF-Slim's form, with random weights whose batch norms keep the signal alive."""
    random = np.random.default_rng(0)

    def layer(x, name, out, kernel=1, stride=1, active=True):
        count = int(x.shape[-1])
        with tf.name_scope(name):
            shape = (kernel, kernel, count, out or 1)
            weights = tf.constant(random.normal(0, (kernel**2 * (count if out else 1)) ** -0.5, shape), tf.float32)
            x = (tf.nn.conv2d if out else tf.nn.depthwise_conv2d)(x, weights, [1, stride, stride, 1], "SAME")
            ranges = ((0.9, 1.3), (0, 0.4), (-0.1, 0.1), (0.8, 1.2))
            statistics = [random.uniform(*each, out or count).astype(np.float32) for each in ranges]
            x = v1.nn.fused_batch_norm(x, *statistics, epsilon=0.001, is_training=False)[0]
        return tf.nn.relu6(x) if active else x

    x = layer(v1.placeholder(tf.float32, (None, size, size, 3), name="input"), "first", 16, 3, 2)
    for index, (channels, stride) in enumerate(BLOCKS):
        y = layer(x, "expand", 6 * int(x.shape[-1])) if index else x
        y = layer(layer(y, "depthwise", 0, 3, stride), "project", max(8, int(channels * width)), active=False)
        x = x + y if index and BLOCKS[index - 1][0] == channels else y
    x = tf.reduce_mean(layer(x, "last", 128), (1, 2), keepdims=True)
    x = tf.nn.bias_add(tf.nn.conv2d(x, noise(1, 1, 128, classes) / 6, 1, "SAME"), noise(classes))
    tf.nn.softmax(tf.reshape(x, (-1, classes)), name="scores")


_STAGES = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
BLOCKS = [(channels, 1 if i else stride) for channels, count, stride in _STAGES for i in range(count)]
