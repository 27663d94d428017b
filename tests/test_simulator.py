"""The simulator plug-in: its pipelines against loops of known speed, and real runtimes under real QEMU."""

import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from edgemeter_simulator.cores import cores
from edgemeter_simulator.driver import SimulatedCore, depends_on_values
from edgemeter_simulator.hollowing import hollow, restored
from edgemeter_simulator.instructions import decoded
from edgemeter_simulator.pipeline import block_cycles
from edgemeter_simulator.toolchain import Toolchain, install, toolchain
from helpers import built, conv, need_part, node, onnx_file

import edgemeter
from edgemeter.devices.device import Device
from edgemeter.extend import ModelFile, Runs
from edgemeter.formats.writing import new_builder
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.target import choose_target
from edgemeter.training import prober
from edgemeter.training.discovery import Discovery
from edgemeter.training.probes.specs import runnable, specs_for

A53, A55, A57, A72, A76, A78 = (f"cortex-a{number}" for number in (53, 55, 57, 72, 76, 78))


def on_vectors(opcode):
    return lambda result: opcode | 31 << 16 | 30 << 5 | result


FMLA, SDOT, SMLAL = map(on_vectors, (0x4E20CC00, 0x4E809400, 0x0E608000))


def load_q(result):
    return 0x3DC00000 | result


def load_d(result):
    return 0xFD400000 | result


def cycles_of_loop(core, words):
    count_down, branch_back = 0xF1000421, 0x54000001 | (-len(words) - 1 & 0x7FFFF) << 5
    return block_cycles([decoded(word) for word in (*words, count_down, branch_back)], cores()[core].pipeline)


@pytest.mark.parametrize(
    ("instruction", "per_cycle"),
    [
        (FMLA, {A53: 1, A55: 1, A57: 1, A72: 1, A76: 2, A78: 2}),  # 8 and 16 operations in float32
        (SDOT, {A55: 1, A76: 2, A78: 2}),
        (SMLAL, {A53: 1, A55: 1, A57: 1, A72: 1, A76: 1, A78: 1}),
        (load_q, {A53: 0.5, A55: 0.5, A57: 1, A72: 1, A76: 2, A78: 3}),
    ],
)
def test_independent_instructions_reach_the_cores_peak(instruction, per_cycle):
    for core, peak in per_cycle.items():
        assert 96 / cycles_of_loop(core, [instruction(index % 24) for index in range(96)]) == pytest.approx(peak, 0.04)


@pytest.mark.parametrize(("core", "latency"), [(A53, 4), (A55, 4), (A76, 2), (A78, 2)])
def test_one_accumulator_waits_for_itself(core, latency):
    assert cycles_of_loop(core, [FMLA(0) & ~(1 << 30)] * 32) / 32 == pytest.approx(latency, 0.04)


def test_only_the_a55_loads_beside_a_multiply_add():
    words = [word for index in range(24) for word in (FMLA(index), load_d(24 + index % 4))]
    assert cycles_of_loop(A55, words) == pytest.approx(25, abs=1)
    assert cycles_of_loop(A53, words) == pytest.approx(48, abs=1)


def test_a_block_that_is_no_loop_waits_for_no_earlier_run():
    chain, pipeline = [decoded(FMLA(0))] * 8, cores()[A76].pipeline
    assert block_cycles(chain, pipeline) == pytest.approx(4, 0.15)
    assert cycles_of_loop(A76, [FMLA(0)] * 8) == 16


@pytest.mark.parametrize(
    ("word", "text", "kind", "size", "reads", "writes"),
    [
        (0x4CDF2800, "ld1 {v0.4s, v1.4s, v2.4s, v3.4s}, [x0], #64", "vector_load", 64, "x0", "v0 v1 v2 v3"),
        (0x4D40C820, "ld1r {v0.4s}, [x1]", "vector_load", 4, "x1", "v0"),
        (0x0D409020, "ld1 {v0.s}[1], [x1]", "shuffling_load", 4, "x1 v0", "v0"),
        (0xAD000440, "stp q0, q1, [x2]", "vector_store", 32, "x2 v0 v1", ""),
        (0x4E181C20, "mov v0.d[1], x1", "from_scalar", 8, "x1 v0", "v0"),
        (0x1F020C20, "fmadd s0, s1, s2, s3", "fma", 4, "v1 v2", "v0"),
        (0xEB01001F, "cmp x0, x1", "alu", 0, "x0 x1", "flags"),
    ],
)
def test_instructions_are_understood(word, text, kind, size, reads, writes):
    assert decoded(word)[:5] == (text, kind, size, tuple(reads.split()), tuple(writes.split()))


def test_any_words_have_a_price_on_every_core():
    draw = random.Random(0)
    for _ in range(60):
        block = [decoded(draw.getrandbits(32)) for _ in range(40)]
        for core in cores().values():
            assert len(block) / core.pipeline.width * 0.9 <= block_cycles(block, core.pipeline) < 4000


def test_an_install_leaves_a_folder_of_other_files_alone():
    Path("mine/wheels").mkdir(parents=True)
    with pytest.raises(edgemeter.EdgemeterError, match="holds other files"):
        install(Toolchain(Path("mine")))
    assert [path.name for path in Path("mine").iterdir()] == ["wheels"]


@pytest.mark.parametrize(
    ("device", "options", "cause"),
    [
        ("sim://cortex-m4", [], "cannot be simulated. Use cortex-a55"),
        ("sim://cortex-a76", ["--threads", "2"], "one thread"),
        ("sim://cortex-a76", ["--cpus", "0"], "single core"),
        ("sim://cortex-a76", ["--frequency", "max"], "no max clock"),
        ("sim://cortex-a76", ["--runtime", "openvino"], "does not simulate openvino"),
        ("sim://cortex-a76", [], "python -m edgemeter_simulator"),
    ],
)
def test_what_cannot_be_simulated_is_one_line(cli, monkeypatch, device, options, cause):
    monkeypatch.setenv("EDGEMETER_SIMULATOR_TOOLS", "nowhere")
    assert cause in cli("measure", conv("tflite"), "--device", device, *options).error


def test_a_model_whose_work_follows_its_values_is_not_hollowed():
    choosy = onnx_file([node("NonZero", ["x"], ["y"])], {"x": (4, 4)}, path="choosy.onnx")
    assert depends_on_values(edgemeter.load(choosy))
    assert not depends_on_values(edgemeter.load(conv("onnx")))


@pytest.fixture
def tools():
    need_part(None if toolchain().is_installed else "the simulator's tools are missing")
    return toolchain()


def simulated(core, runtime):
    return SimulatedCore(choose_target(RUNTIMES[runtime], Device(f"sim://{core}")))


def pointwise(model_format, precision="float32", side=32, channels=64):
    net = new_builder(model_format, precision)
    net.conv(net.input(net.image(channels, (side, side))), channels, 1)
    return ModelFile(*runnable(net, "pointwise"))


def hottest_loop(driver, model):
    _, block = max(driver.count(model).counts.blocks, key=lambda each: each[0] * len(each[1]))
    return [instruction.text for instruction in driver.pricer.instructions(block)]


def test_hollowing_can_be_undone(tools):
    (path,) = tools.packages(is_hollowed=False).glob("ncnn/*.so")
    table, whole = {}, path.read_bytes()
    before, after = (np.frombuffer(each, "<u4", len(each) // 4) for each in (whole, hollow(whole, table)))
    changed = before != after
    assert changed.sum() > 10_000
    assert restored(after[changed].tolist(), list(table)) == before[changed].tolist()
    kinds = {decoded(word).kind for word in table if decoded(word).text != "unknown"}
    assert kinds == {"fma", "dot", "widening_mla", "widening_mul", "pairwise_accumulate"}


@pytest.mark.parametrize(
    ("runtime", "precision"), [("litert", "int8"), ("onnxruntime", "qdq"), ("ncnn", "float32")], ids=str
)
def test_each_runtime_picks_the_cores_own_microkernels(tools, runtime, precision):
    """Only Armv8.2 has dot products and float16, and the A55's kernels load half a vector at a time."""
    loops = {}
    for core in (A53, A55, A72, A76):
        with simulated(core, runtime) as driver:
            loops[core] = "\n".join(hottest_loop(driver, pointwise(RUNTIMES[runtime].format, precision)))
    assert [core for core, loop in loops.items() if re.search(r"dot |fmla v\d+\.8h", loop)] == [A55, A76]
    assert [core for core in (A55, A76) if re.search(r"mov v\d+\.d\[1\], x", loops[core])] == [A55]
    assert (loops[A53] == loops[A72]) == (runtime == "onnxruntime")  # which has one kernel for both


def test_counts_follow_the_arithmetic_and_the_caches(tools):
    with simulated(A76, "litert") as driver:
        small, large = (driver.time(pointwise("tflite", side=side), Runs()).counters for side in (8, 128))
        hollowed, whole = (driver.count(pointwise("tflite"), is_hollowed=each).counts for each in (True, False))
    assert 1 < large["cycles"] / (128 * 128 * 64 * 64 / 8) < 1.8  # over those of the peak
    assert large["l3_misses"] == pytest.approx(2 * 128 * 128 * 64 * 4 / 64, 0.05)  # each line of input and output
    assert small["l2_misses"] < 20
    assert hollowed.instructions == pytest.approx(whole.instructions, 0.001)


def test_measure_says_that_it_simulated_and_repeats(tools, cli):
    path = conv("tflite")
    arguments = "measure", path, "--device", "sim://cortex-a55", "--frequency", "1GHz"
    first, second = (cli(*arguments, "--json").records[0] for _ in range(2))
    assert first["latency_ms"] == pytest.approx(second["latency_ms"], 0.001)
    assert first["latency_ms"] == pytest.approx(first["counters"]["cycles"] / 1e6, 1e-4)
    assert first["statistic"] == "simulated"
    assert not any(first["setup"][name] for name in ("system", "product", "ram_bytes", "runtimes"))  # the host's
    assert first["setup"]["frequency_khz"] == 1_000_000
    shown = cli(*arguments).out
    assert "simulated" in shown
    assert "measured" not in shown


def test_the_runtimes_own_fusions_show(tools):
    def build(net):
        net.op("relu", [net.conv(net.input(net.image(8, (8, 8))), 8, 1)])

    with simulated(A76, "onnxruntime") as driver:
        assert Discovery(driver).profiles
        kernels = [layer.op for layer in driver.kernels(ModelFile(edgemeter.load(built("onnx", build))))]
    assert "Relu" not in kernels
    assert any("Conv" in name for name in kernels)


def test_a_tiny_build_repeats_and_predicts_as_simulated(tools, monkeypatch):
    few = [spec for spec in specs_for("ncnn") if spec.name in ("pointwise/float32", "relu/float32")]
    monkeypatch.setattr(prober, "specs_for", lambda _: few)
    first, second = (
        edgemeter.build(f"{name}.predictor", device="sim://cortex-a76", runtime="ncnn", budget=10) for name in "ab"
    )
    model = pointwise("ncnn", side=16)
    with simulated(A76, "ncnn") as driver:
        simulated_ms = driver.time(replace(model, is_probe=True), Runs()).latency_ms
    found = first.predict(model.graph)
    assert found.basis == "simulated"
    assert found.latency_ms == pytest.approx(simulated_ms, 0.3)
    assert second.predict(model.graph).latency_ms == pytest.approx(found.latency_ms, 0.01)


def test_an_ncnn_probe_costs_what_its_layer_does_inside_a_network(tools):
    """Packing its input and unpacking its output would take several times as long as the layer."""

    def chain(length):
        net = new_builder("ncnn")
        x = net.input(net.image(64, (56, 56)))
        for _ in range(length):
            x = net.depthwise(x, 3)
        return ModelFile(*runnable(net, "chain"), is_probe=True)

    with simulated(A76, "ncnn") as driver:
        one, five = (driver.time(chain(length), Runs()).latency_ms for length in (1, 5))
    assert one == pytest.approx((five - one) / 4, 0.25)
