"""Energy, memory with no device, and the columns of a table that say more than its latency."""

import random
from pathlib import Path

import pytest
from helpers import built, random_candidate

import edgemeter
from edgemeter.formats.table import read_table
from edgemeter.predictor.catalogue import SHIPPED

METERED = "pi4-tflite-ruy"


def test_energy_is_the_boards_power_times_the_latency(examples):
    found = edgemeter.predict(examples["tflite"], METERED)
    assert 5.0 < found.energy_mj / found.latency_ms < 6.9  # the watts in its source
    assert found.energy_high_mj / found.energy_mj > found.high_ms / found.latency_ms
    assert found.energy_low_mj < found.energy_mj and "idle" in found.energy_includes


def test_energy_gates_and_is_null_where_none_was_metered(cli, examples):
    found = edgemeter.predict(examples["tflite"], METERED)
    limits = {"over": found.energy_mj * 0.9, "close": found.energy_mj * 1.01, "fits": found.energy_high_mj * 1.01}
    for verdict, limit in limits.items():
        assert edgemeter.predict(examples["tflite"], METERED, max_mj=limit).verdict == verdict
    unknown = cli("predict", examples["onnx"], "--predictor", "pi5-onnx-4threads", "--max-mj", 1e9, "--json")
    assert unknown.status == 3 and unknown.records[0]["energy_mj"] is None


def test_every_predictor_gives_a_memory_that_holds_the_weights(examples):
    weights_mb = edgemeter.inspect(examples["onnx"]).weights_bytes / 2**20
    graph = edgemeter.load(examples["onnx"])
    for predictor in map(edgemeter.Predictor.load, SHIPPED.glob("*.predictor")):
        if predictor.setup.runtime not in ("llama.cpp", "mlx-lm", "rkllm"):
            found = predictor.predict(graph)
            assert found.memory_low_mb < found.memory_mb < found.memory_high_mb, predictor.name
            assert found.memory_mb > weights_mb, predictor.name


@pytest.mark.parametrize("model_format", ["tflite", "onnx"])
def test_inspect_counts_weights_and_live_tensors(model_format):
    def chain(net):
        x = net.conv(net.input(net.image(4, (10, 10))), 32)
        net.conv(net.conv(x, 16), 2)

    found = edgemeter.inspect(built(model_format, chain))
    assert found.weights_bytes == 4 * found.parameters
    assert found.peak_tensor_bytes == 4 * 10 * 10 * (32 + 16)


def table(rows, header="model,latency_ms,dims,precision,energy_mj"):
    Path("times.csv").write_text("\n".join([header, *rows]), encoding="utf-8")
    return "times.csv"


def test_fit_learns_a_power_for_each_precision():
    source, rows = edgemeter.Predictor.load("pixel4-tflite-1large"), []
    for seed in range(12):
        edgemeter.convert(net := random_candidate(seed, 3), f"{seed}.onnx")
        for precision, watts in (("fp32", 4), ("int8", 2)):
            ms = source.predict(net, precision=precision).latency_ms
            rows.append(f"{seed}.onnx,{ms:.5f},,{precision},{watts * ms:.5f}")
    edgemeter.fit(table(rows), "own.predictor")
    unseen = random_candidate(99, 3)
    for precision, watts in (("fp32", 4), ("int8", 2)):
        found = edgemeter.predict(unseen, "own.predictor", precision=precision)
        assert found.latency_ms == pytest.approx(source.predict(unseen, precision=precision).latency_ms, rel=0.2)
        assert found.energy_mj / found.latency_ms == pytest.approx(watts, rel=0.1)


def test_calibrating_drops_the_sources_power_and_says_what_it_never_saw(cli, examples):
    result = cli("calibrate", "--predictor", METERED, table([f"{examples['tflite']},10"]), "-o", "own.predictor")
    assert "no int8 convolutions" in result.out and "no float convolutions" not in result.out
    assert edgemeter.predict(examples["tflite"], "own.predictor").energy_mj is None


def test_a_row_names_its_model_and_gives_its_size_and_precision():
    rows = ["timm:test_resnet,1,side=32", "timm:test_resnet,1,side=96,int8"]
    found = edgemeter.evaluate(METERED, table(rows))
    small = edgemeter.predict("timm:test_resnet", METERED, dims={"side": 32})
    large = edgemeter.predict("timm:test_resnet", METERED, dims={"side": 96}, precision="int8")
    assert [each.latency_ms for each in found.models] == pytest.approx([small.latency_ms, large.latency_ms])


def test_the_columns_read_back_however_they_are_saved():
    draw = random.Random(0)
    for _ in range(100):
        dims = {name: draw.randrange(1, 999) for name in draw.sample(["side", "batch", "n_1"], draw.randrange(3))}
        mj = draw.randrange(1, 99999) / 100
        delimiter, mark = draw.choice([(",", "."), (";", ","), ("\t", ".")])
        sizes = draw.choice([" ", ", ", ";"]).join(f"{name}={size}" for name, size in dims.items())
        cells = "m.onnx", f"1{mark}50", f'"{sizes}"', draw.choice(["INT8", "uint8"]), f"{mj:.2f} mJ".replace(".", mark)
        header = delimiter.join(("Model", "Latency (ms)", "dims", "Precision", "Energy (mJ)"))
        assert read_table(table([delimiter.join(cells)], header)) == [("m.onnx", 1.5, dims, "int8", mj)]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("320,,", "not the sizes"),
        ("side=1 side=2,,", "not the sizes"),
        (",w8a16,", "not a precision"),
        (",,-3", "not an energy"),
        (",,3 ms", "not an energy"),
    ],
)
def test_a_bad_cell_is_named(cells, cause):
    with pytest.raises(edgemeter.EdgemeterError, match=f"line 2: .* is {cause}"):
        read_table(table([f"m.onnx,1.5,{cells}"]))
