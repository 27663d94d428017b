"""Small models for tests."""

import contextlib
import os
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import Builder
from onnx import helper, numpy_helper

import edgemeter
from edgemeter.extend import Driver, Layer
from edgemeter.formats.reading import read_bytes
from edgemeter.formats.writing import new_builder, write_model
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.predictor.features import Features
from edgemeter.predictor.lowering import lower_for
from edgemeter.records.errors import InternalError
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.target import choose_target
from edgemeter.training.fit.table_fit import RULES
from edgemeter.training.stored_sizes import STORED_FIELDS

FIXTURES = Path(__file__).parent / "fixtures"
LITERT, ONNXRUNTIME = FIXTURES / "litert_v1.predictor", FIXTURES / "onnxruntime_v1.predictor"
ONNXRUNTIME_2 = FIXTURES / "onnxruntime_v2.predictor"
SHARED = Path(__file__).resolve().parents[2] / "shared" / "models"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real models in ../shared are absent")

node = helper.make_node


def info(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def weights(*shape):
    return np.random.default_rng(0).uniform(-0.2, 0.2, shape).astype(np.float32)


def onnx_file(nodes, inputs, outputs=("y",), constants=None, path="model.onnx", opset=17, functions=(), **saving):
    """`inputs` maps names to shapes, or lists value infos."""
    inputs = [info(*item) for item in inputs.items()] if isinstance(inputs, dict) else inputs
    outputs = [onnx.ValueInfoProto(name=each) if isinstance(each, str) else each for each in outputs]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), ("com.microsoft", 1), ("acme", 1))]
    graph = helper.make_graph(nodes, "test", inputs, outputs, stored)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets, functions=functions), path, **saving)
    return str(path)


def built(model_format, build, precision="float32", path=None):
    net = new_builder(model_format, precision)
    build(net)
    path = Path(path or f"model.{model_format}")
    path.write_bytes(write_model(net))
    return str(path)


def conv(model_format, batch=1, size=(32, 32), channels=32, groups=1, precision="float32", path=None):
    def build(net):
        net.conv(net.input(net.image(channels, size, batch)), channels, 3, groups=groups)

    return built(model_format, build, precision, path)


def edit_tflite(path, change):
    """Apply `change` to the file's objects, through LiteRT's own schema."""
    model = schema.ModelT.InitFromPackedBuf(Path(path).read_bytes(), 0)
    change(model)
    builder = Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    Path(path).write_bytes(builder.Output())
    return str(path)


def make_custom(model, position, name):
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = name
    model.operatorCodes.append(code)
    model.subgraphs[0].operators[position].opcodeIndex = len(model.operatorCodes) - 1


def with_custom_op(name="MyDecoder"):
    def build(net):
        net.op("tanh", [net.conv(net.input(net.image(16, (20, 20))), 16, 3)])

    return edit_tflite(built("tflite", build, path="custom.tflite"), lambda model: make_custom(model, 1, name))


def loop_model(limit=None, stops=False, path="loop.onnx"):
    """A matrix product in a loop. With no limit and no stop, it never ends."""
    again = node("Less", ["i", "three"], ["again"]) if stops else node("Identity", ["go"], ["again"])
    ends = [info("i", [], np.int64), info("go", [], bool), info("state", [32, 64])]
    nodes = [node("MatMul", ["state", "w"], ["next"], "step"), again]
    body = helper.make_graph(nodes, "body", ends, [info("again", [], bool), info("next", [32, 64])])
    constants = {"w": weights(64, 64), "yes": True, "three": np.int64(3), "limit": np.int64(limit or 0)}
    loop = node("Loop", ["limit" if limit else "", "yes", "x"], ["y"], body=body)
    return onnx_file([node("Relu", ["input"], ["x"]), loop], {"input": [32, 64]}, constants=constants, path=path)


PHONE = "cortexA76cpu_tflite21"


def loops_of(kernel):
    """All of its size that no padding, type or neighbour changes."""
    return tuple(Features(np.array([kernel.row()[1]], float), []).matrix(STORED_FIELDS[:8]).ravel().tolist())


def kernels_of(model, **reading):
    """The kinds and loop sizes that a fitted predictor would price, in any order."""
    lowered = lower_for(edgemeter.load(model, **reading), frozenset(RULES), ANY_FORMAT)
    assert not lowered.unpriced
    return sorted((kernel.key, loops_of(kernel), kernel.times) for kernel in lowered.kernels)


def random_net(seed, model_format="tflite"):
    """The same CNN for a seed, whatever the format."""
    draw, net = random.Random(seed), new_builder(model_format, "float32")
    x = net.conv(net.input(net.image(3, (draw.choice((32, 48, 64)),) * 2)), draw.randrange(8, 33), 3)
    for _ in range(draw.randint(3, 8)):
        width, block = draw.randrange(8, 97), draw.choice(("conv", "depthwise", "residual", "concat", "pool", "gate"))
        if block == "conv":
            x = net.activation(net.conv(x, width, draw.choice((1, 3, 5))), draw.choice(("relu", "hard_swish", None)))
        elif block == "depthwise":
            x = net.activation(net.depthwise(net.conv(x, width), draw.choice((3, 5)), draw.choice((1, 2))), "relu")
        elif block == "residual":
            x = net.activation(net.op("add", [x, net.conv(x, net.channels(x), 3)]), "relu")
        elif block == "concat":
            x = net.concat([x, net.conv(x, width)], net.channel_axis)
        elif block == "gate":
            x = net.op("mul", [x, net.op("sigmoid", [net.conv(net.global_pool(x), net.channels(x))])])
        else:
            x = net.pool(x, "max_pool", 3, 1, same=True)
    net.dense(net.reshape(net.global_pool(x), (1, -1)), 10)
    return read_bytes(f"net_{seed}", write_model(net))


@contextlib.contextmanager
def refusal_allowed():
    """An error that blames the input is a fair answer to a mutant. An internal error is not."""
    try:
        yield
    except InternalError:
        raise
    except edgemeter.EdgemeterError:
        pass


def need_part(obstacle):
    """Skip for a real program that is missing. CI installs them all, so there only a lack of confinement may skip."""
    if obstacle and "missing" in obstacle and os.environ.get("EDGEMETER_REQUIRE_PARTS"):
        pytest.fail(obstacle)
    if obstacle:
        pytest.skip(obstacle)


def random_candidate(seed, most=8):
    """A network from the public builder, with every kind of layer."""
    draw, net = random.Random(seed), edgemeter.Network(f"net_{seed}")
    x = net.conv(net.input(draw.choice((32, 45)), 40), draw.randrange(8, 33), 3, activation="relu")
    for _ in range(draw.randint(2, most)):
        width, kernel, stride = draw.randrange(4, 97), draw.choice((1, 3, 5)), draw.choice((1, 1, 2))
        activation = draw.choice((None, "relu", "relu6", "hard_swish", "hard_swish", "silu", "tanh"))
        block = draw.randrange(7)
        if block == 0:
            x = net.conv(x, width, kernel, stride, activation=activation)
        elif block == 1:
            x = net.depthwise(net.conv(x, width, activation=activation), max(kernel, 3), stride, activation="relu6")
        elif block == 2:
            x = net.add(x, net.conv(x, x.channels, 3, dilation=stride), activation=activation)
        elif block == 3:
            x = net.activation(net.concat([x, net.conv(x, width)]), activation)
        elif block == 4:
            x = net.multiply(
                x, net.conv(net.global_pool(x), x.channels, activation=draw.choice(("sigmoid", "hard_sigmoid")))
            )
        else:
            x = (net.max_pool if block == 5 else net.average_pool)(x, 3, stride, padding="same")
    net.softmax(net.dense(net.global_pool(x) if seed % 2 else x, 10))
    return net


def users_folder(folder):
    """Fills it with files under names that edgemeter also uses. Returns a check that none was changed or run."""
    script = f"touch '{folder.absolute()}/ran'\n"
    for name in ("run/results.csv", "run/pids", "lock", "restore", "clock", "made-by-me"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(script)

    def contents():
        return {path: path.is_file() and path.read_text() for path in folder.rglob("*")}

    before = contents()
    return lambda: contents() == before


class StandIn(Driver):
    """Takes a runtime's place, with functions that give a Graph's milliseconds and the types of its kernels."""

    def __init__(self, runtime, time, kernels=None):
        super().__init__(choose_target(RUNTIMES[runtime]))
        self._time, self._kernels = time, kernels

    def load(self, model):
        return model.graph

    def time(self, model, runs):
        return self.measurement([self._time(model)])

    def profile(self, model, runs):
        if not self._kernels:
            return super().profile(model, runs)
        return self.measurement([1], layers=tuple(Layer(op, op, 1) for op in self._kernels(model)))
