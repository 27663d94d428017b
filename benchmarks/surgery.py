"""How `graph merge`, `diff` and `obfuscate` scale from 10,000 nodes to 100,000, and what an embedded table costs.

The graph is a chain that changes device at every tenth node. Most of a rewrite's time is its check.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import edgemeter
from edgemeter import graphdef
from edgemeter.formats.extras import need

tf = need("tensorflow", "this benchmark")
v1 = tf.compat.v1

SIZES = (10_000, 100_000)
ROUNDS = 2


def partitions(count):
    """A chain that crosses between two devices at every tenth node."""
    parts, devices = [v1.GraphDef(), v1.GraphDef()], [f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in (0, 1)]
    kind, side, last = {"type": 1}, 0, "x"
    parts[0].node.add(
        name="x", op="Placeholder", device=devices[0], attr={"dtype": kind, "shape": {"shape": {"dim": [{"size": 8}]}}}
    )
    for index in range(count):
        if index % 10 == 9:
            route = {"tensor_name": f"edge_{index}", "send_device": devices[side], "recv_device": devices[1 - side]}
            attrs = {key: {"s": text.encode()} for key, text in route.items()} | {"send_device_incarnation": {"i": 1}}
            parts[side].node.add(name=f"send_{index}", op="_Send", input=[last], attr=attrs | {"T": kind})
            side, last = 1 - side, f"receive_{index}"
            parts[side].node.add(name=last, op="_Recv", attr=attrs | {"tensor_type": kind})
        last = (
            parts[side]
            .node.add(name=f"layer_{index}/cos", op="Cos", input=[last], device=devices[side], attr={"T": kind})
            .name
        )
    for index, part in enumerate(parts):
        Path(f"{count}-{index}.pb").write_bytes(part.SerializeToString())


def scaling():
    jobs = {
        "merge": lambda n: graphdef.merge([f"{n}-0.pb", f"{n}-1.pb"], f"{n}.pb").check.max_difference == 0,
        "obfuscate": lambda n: graphdef.obfuscate(f"{n}.pb", f"{n}-hidden.pb", "names.txt").check.max_difference == 0,
        "diff, equal": lambda n: not graphdef.diff(f"{n}.pb", f"{n}.pb"),
        "diff, all renamed": lambda n: len(graphdef.diff(f"{n}.pb", f"{n}-hidden.pb")) > n,
    }
    for size in SIZES:
        partitions(size)
    for name, job in jobs.items():
        best = dict.fromkeys(SIZES, np.inf)
        for size in SIZES * ROUNDS:
            start = time.perf_counter()
            assert job(size)
            best[size] = min(best[size], time.perf_counter() - start)
        small, large = best.values()
        print(f"{name}: {small:.2f} s and {large:.2f} s, {large / small:.1f} times (target: about 10)", flush=True)


def table(keys=200_000):
    with tf.Graph().as_default() as graph:
        contents = tf.lookup.KeyValueTensorInitializer(
            [f"word{i}" for i in range(keys)], tf.range(keys, dtype=tf.int64)
        )
        v1.lookup.StaticHashTable(contents, -1).lookup(v1.placeholder(tf.string, [None], name="words"), name="ids")
    output = edgemeter.freeze(graph.as_graph_def(), "table.pb").outputs[0].name
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(Path("table.pb").read_bytes()), name="")
        times = []
        for _ in range(200):
            start = time.perf_counter()
            assert session.run(f"{output}:0", {"words:0": ["word7"]}) == [7]
            times.append(1000 * (time.perf_counter() - start))
    print(f"a table of {keys:,} keys: the first call takes {times[0]:.0f} ms, later ones {np.median(times):.2f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        table()
        scaling()
