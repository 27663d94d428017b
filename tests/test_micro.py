"""The arena and the lacking ops, against the real TFLite Micro interpreter."""

import re
from pathlib import Path

import pytest
from helpers import SHARED, built, conv, needs_shared

import edgemeter
from edgemeter.training.probes.specs import draw_net, runnable, specs_for

micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime", reason="it is built only for x86-64 Linux")
ROOM_BYTES = 128 << 20


def real_arena(path, capfd, *, runs=True):
    """None if the interpreter refuses the model."""
    try:
        interpreter = micro.Interpreter.from_file(str(path), arena_size=ROOM_BYTES)
        if runs:
            interpreter.invoke()
    except RuntimeError:
        return None
    capfd.readouterr()
    interpreter.print_allocations()
    return int(re.search(r"allocation total (\d+)", "".join(capfd.readouterr()))[1])


@needs_shared
def test_real_models(capfd):
    paths, loaded = [*SHARED.glob("tflite/*.tflite"), SHARED.parent / "faults/reports/streaming.tflite"], 0
    for path in paths:
        found, real = edgemeter.inspect(path), real_arena(path, capfd, runs=False)
        assert found.arena_bytes == (real and pytest.approx(real, 0.05)), path.name
        assert real or found.lacking_on_micro, path.name
        loaded += bool(real)
    assert loaded >= 12


def test_generated_models(capfd):
    specs = [spec for spec in specs_for("tflite") if spec.precision != "uint8" and not spec.generator.first]
    sized = 0
    for spec in specs:
        Path("model.tflite").write_bytes(runnable(draw_net(spec, "tflite", 0, 0.01), spec.name)[1])
        found, real = edgemeter.inspect("model.tflite"), real_arena("model.tflite", capfd, runs=False)
        if found.arena_bytes:
            assert found.arena_bytes == pytest.approx(real, 0.05), spec.name
            sized += 1
        else:
            assert real is None or "LSTM" in found.lacking_on_micro[0], spec.name  # which would misread its weights
    assert sized >= 0.7 * len(specs)


@pytest.mark.parametrize(("dtype", "lacking"), [("int32", ()), ("uint8", ("CAST of float32 to uint8",))])
def test_a_type_that_fails_only_at_the_run_is_named_beside_the_arena(capfd, dtype, lacking):
    found = edgemeter.inspect(path := built("tflite", lambda net: net.op("cast", [net.input((1, 8))], dtype=dtype)))
    assert found.arena_bytes
    assert found.lacking_on_micro == lacking
    assert (real_arena(path, capfd) is None) == bool(lacking)


def test_the_text_gives_the_arena_and_the_flash_or_what_is_lacking(cli):
    found = edgemeter.inspect(path := conv("tflite", precision="int8"))
    assert found.flash_bytes == Path(path).stat().st_size
    assert f"an arena of {found.arena_bytes:,} bytes; {found.flash_bytes:,} bytes of flash" in cli("inspect", path).out
    lacking = built("tflite", lambda net: net.op("gelu", [net.input((1, 8))]))
    assert "TFLite Micro: no kernel for GELU" in cli("inspect", lacking).out
    other = edgemeter.inspect(conv("onnx"))
    assert (other.arena_bytes, other.flash_bytes, other.lacking_on_micro) == (None, None, ())
