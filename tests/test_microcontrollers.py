"""The catalogue's microcontrollers, advice on memory, and Vela's estimates."""

import lzma
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SHARED, built, conv, needs_shared

import edgemeter
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.static_memory import static_amounts
from edgemeter.records.quantities import MB

H7, TFLM = "stm32h747-cubeai-cpu", "stm32h743-tflm-cpu"


def small(precision="int8", side=48, channels=16, units=10, path=None, last=None):
    def build(net):
        x = net.activation(net.conv(net.input((1, side, side, 3)), channels, 3), "relu")
        x = net.conv(net.activation(net.depthwise(x, 3, 2), "relu"), 64)
        x = net.dense(net.reshape(net.global_pool(x), (1, -1)), units)
        last and net.op(last, [x])

    return built("tflite", build, precision, path)


def codes(found):
    return {doubt.code: doubt.kind for doubt in found.doubts}


@pytest.fixture
def keyword_spotter():
    packed = SHARED.with_name("data") / "mlperf-tiny/models/kws_ref_model.tflite.xz"
    Path("kws.tflite").write_bytes(lzma.decompress(packed.read_bytes()))
    return "kws.tflite"


@needs_shared
def test_one_command_says_whether_a_keyword_spotter_fits_a_cortex_m4(cli, keyword_spotter):
    asked = "predict", keyword_spotter, "--on", "cortex-m4@80MHz", "--max-ms", "500", "--json"
    done = cli(*asked, "--max-mb", "0.128")
    assert (done.status, done.records[0]["verdict"], done.records[0]["basis"]) == (0, "fits", "published")
    assert all(0.015 < each["memory_mb"] < 0.04 and 0.04 < each["flash_mb"] < 0.15 for each in done.records)
    assert {each["verdict"] for each in cli(*asked, "--max-mb", "0.008").records} == {"over"}


@needs_shared
def test_tflite_micros_memory_is_near_its_arena(keyword_spotter):
    for path in (keyword_spotter, small()):
        assert edgemeter.predict(path, TFLM).memory_mb * MB == pytest.approx(edgemeter.inspect(path).arena_bytes, 0.15)


def test_a_result_overwrites_only_an_input_that_nothing_else_reads():
    def amounts(is_read_again):
        def build(net):
            y = net.conv(x := net.input((1, 32, 32, 8)), 8)
            net.conv(net.op("add", [x, y]) if is_read_again else y, 12)

        return static_amounts(lower(edgemeter.load(built("tflite", build, "int8")), frozenset()))

    assert amounts(False) == {"channels": 20, "overlapped_tensors": 12 / 1024, "outputs": 12 / 1024}
    assert amounts(True)["overlapped_tensors"] == 16 / 1024


@pytest.mark.parametrize(
    ("sizes", "code"), [({"side": 256, "channels": 32}, "over_ram"), ({"units": 50_000}, "over_flash")]
)
def test_ram_and_flash_are_limits_of_the_part(sizes, code):
    found = edgemeter.predict(small(**sizes), H7, max_ms=1e9)
    assert (found.verdict, codes(found)[code]) == ("over", "certain")
    assert {"over_ram", "over_flash"} & codes(found).keys() == {code}
    assert edgemeter.predict(small(**sizes), "cortex-m7-cubeai-cpu", max_ms=1e9).verdict == "fits"


def test_weights_stay_in_flash():
    light, heavy = (edgemeter.predict(small(units=units), H7) for units in (10, 5000))
    assert heavy.flash_mb - light.flash_mb == pytest.approx(4990 * 68 / MB, 0.15)
    assert heavy.memory_mb < 1.2 * light.memory_mb


def test_a_float_model_is_slower_larger_and_in_doubt():
    narrow, wide = (edgemeter.predict(small(precision), "stm32l4r5-cubeai-cpu") for precision in ("int8", "float32"))
    assert "untimed_precision" in codes(wide).keys() - codes(narrow)
    assert wide.latency_ms > 2 * narrow.latency_ms and wide.memory_mb > 3 * narrow.memory_mb
    assert edgemeter.predict(small("float32"), "stm32l4r5-cubeai-cpu", max_ms=2 * wide.latency_ms).verdict == "unproven"


def test_an_op_that_tflite_micro_lacks_proves_no_budget():
    found = edgemeter.predict(small(last="gelu"), TFLM, max_ms=1e9)
    assert found.verdict == "unproven" and "GELU" in found.verdict_reason


def test_another_clock_scales_the_time_and_keeps_the_energy():
    usual, slow = (edgemeter.predict(small(), f"stm32u575-cubeai-cpu{clock}") for clock in ("", "@40MHz"))
    assert (slow.latency_ms, slow.energy_mj) == pytest.approx((4 * usual.latency_ms, usual.energy_mj))


def test_a_calibration_for_a_cortex_m_starts_from_microcontrollers_and_no_other_does():
    Path("times.csv").write_text(f"model,latency_ms\n{small()},180\n")
    for cpu, is_micro in (("Cortex-M4", True), ("C906", False)):
        made = edgemeter.calibrate(None, "times.csv", output="part.predictor", setup=edgemeter.Setup(cpu=cpu))
        kin = [edgemeter.predict(small(), name) for name in made.calibration.kin]
        assert {each.flash_mb is not None for each in kin} == {is_micro}
        assert (made.predict(small()).memory_mb < 0.2) == is_micro


def test_advice_aims_at_memory_and_names_the_peak(cli):
    path = small("float32", side=96)
    found = edgemeter.advise(path, H7, max_mb=0.12)
    assert [(each.shape, each.bytes) for each in found.peak_tensors] == [
        ((1, 96, 96, 16), 96 * 96 * 64),
        ((1, 48, 48, 16), 48 * 48 * 64),
    ]
    assert found.verdict == "over" and found.options
    assert all(each.fits and each.memory_mb < 0.12 for each in found.options)
    assert "1x96x96x16" in cli("advise", path, "--predictor", H7, "--max-mb", "0.12").out
    assert "--max-ms, --min-fps or --max-mb" in cli("advise", path, "--predictor", H7).error


def test_advice_narrows_only_the_layers_that_make_the_peak():
    def build(net):
        x = net.conv(net.conv(net.input((1, 64, 64, 3)), 96), 8, 3, 4)
        net.conv(net.conv(net.conv(x, 64, 3), 64, 3), 10)

    found = edgemeter.advise(built("tflite", build, "int8"), H7, max_mb=0.25)
    local, whole = (next(x for x in found.options if x.change.startswith(words)) for words in ("width of", "width x"))
    assert local.fits and local.latency_ms > whole.latency_ms


def test_both_budgets_must_hold():
    base = edgemeter.predict(path := small(side=96), H7)
    found = edgemeter.advise(path, H7, max_ms=base.high_ms * 0.9, max_mb=base.memory_mb * 0.5)
    assert found.options
    assert all(each.high_ms <= found.max_ms and each.memory_mb <= found.max_mb for each in found.options)


def test_velas_figures_are_its_own(cli):
    path = small(path="a b;$(touch x).tflite")
    Path("plain.tflite").write_bytes(Path(path).read_bytes())
    command = sys.executable, "-m", "ethosu.vela", "plain.tflite", "--accelerator-config", "ethos-u55-64"
    said = subprocess.run([*command, "--verbose-cycle-estimate"], capture_output=True, text=True, check=True).stdout
    asked = "--runtime", "vela", "--delegate", "ethos-u55-64", "--frequency", "400MHz", "--max-ms", "50", "--profile"
    (found,) = cli("measure", path, *asked, "--json").records
    assert f" {found['counters']['cycles']} cycles/batch" in said
    assert f" {found['peak_memory_mb'] * 1024:.2f} KiB" in said
    assert found["latency_ms"] == found["counters"]["cycles"] / 400_000
    assert sum(layer["latency_ms"] for layer in found["layers"]) == pytest.approx(found["latency_ms"], 0.02)
    assert (found["statistic"], found["setup"]["cpu"], found["verdict"]) == ("Vela's estimate", "Ethos-U55-64", "fits")
    assert (found["delegation"]["fallback"], found["setup"]["device"]) == ({}, None)


def test_an_op_that_vela_leaves_to_the_cpu_proves_no_budget():
    def build(net):
        y = net.conv(net.input((1, 8, 8, 8)), 8)
        net.op("sin", [net.multi("dequantize", [y], [net.tensor(y.dims, "float32")])[0]])

    found = edgemeter.measure(built("tflite", build, "int8"), runtime="vela", max_ms=1e6)
    assert (found.delegation.fallback, found.verdict) == ({"DEQUANTIZE": 1, "SIN": 1}, "unproven")


def test_what_vela_cannot_estimate_is_an_error(cli):
    assert "--to int8" in cli("measure", conv("tflite"), "--runtime", "vela").error
    assert "estimates of its own" in cli("build", "--runtime", "vela").error
    assert "only estimates" in cli("measure", small(), "--runtime", "vela", "--sustain", "1").error
