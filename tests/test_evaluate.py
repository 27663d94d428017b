from pathlib import Path

import msgspec
import pytest
from helpers import LITERT, conv
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import edgemeter
from edgemeter.formats.table import read_table


@pytest.fixture
def ladder(predictors):
    """Four models and their predictions."""
    paths = [conv("tflite", size=(side, side), path=f"m{side}.tflite") for side in (8, 16, 32, 64)]
    return {path: predictors["tflite"].predict(path).latency_ms for path in paths}


def test_scores_from_a_table(cli, ladder):
    errors = (0.01, -0.04, 0.08, -0.9)
    rows = [f"{path},{1000 * ms / (1 + error)}" for (path, ms), error in zip(ladder.items(), errors, strict=True)]
    Path("times.csv").write_text("\n".join(["model,latency_us", *rows, "absent.tflite,5"]))
    result = cli("evaluate", "--predictor", LITERT, "times.csv", "--json")
    failure, record = result.records
    assert (result.status, failure["model"]) == (1, "absent.tflite")
    assert [record[key] for key in ("count", "within_5", "within_10", "covered", "drift")] == [
        4,
        0.5,
        0.75,
        0.75,
        None,
    ]
    assert (record["median_error"], record["spearman"]) == pytest.approx((0.06, 1))


def slowed(predictor, ladder, factor, **setup):
    return [
        edgemeter.Measurement(
            model=path,
            setup=msgspec.structs.replace(predictor.setup, **setup),
            latency_ms=ms * factor,
            statistic=None,
            yardstick_ms=predictor.yardstick_ms * factor,
        )
        for path, ms in ladder.items()
    ]


def test_drift_is_reported_and_removed(predictors, ladder):
    found = edgemeter.evaluate(predictors["tflite"], slowed(predictors["tflite"], ladder, 1.25))
    assert (found.drift, found.median_error, found.raw.median_error) == pytest.approx((1.25, 0, 0.2))


def test_another_setup_is_named_and_is_not_drift(predictors, ladder):
    found = edgemeter.evaluate(predictors["tflite"], slowed(predictors["tflite"], ladder, 1.25, threads=4))
    assert (found.drift, found.median_error) == (None, pytest.approx(0.2))
    assert "threads: 1 against 4" in found.warnings[0]


def test_models_are_measured_or_read_from_a_measurement_file(cli, ladder):
    cli("measure", *ladder, "--duration", "20ms", "-o", "saved.json")
    for sources in (ladder, ["saved.json"]):
        result = cli("evaluate", "--predictor", LITERT, *sources, "--duration", "20ms", "--json")
        assert (result.status, [row["model"] for row in result.records[0]["models"]]) == (0, list(ladder))
    assert "than at the build" in cli("evaluate", "--predictor", LITERT, "saved.json").out
    conv("tflite", size=(9, 9), path="m8.tflite")
    assert "m8.tflite: the file has changed" in cli("evaluate", "--predictor", LITERT, "saved.json").err


@pytest.mark.parametrize(
    "data",
    [
        b"model,latency_ms\na.tflite,1.5\nb c.onnx,1200\n",
        b"\xef\xbb\xbfModel;Latency (ms)\r\na.tflite;1,5\r\n\r\nb c.onnx;1.200,0\r\n;\r\nTotal;1.201,5",
        "model\tlatency_us\na.tflite\t1500\nb c.onnx\t1 200 000\n".encode("utf-16"),
        b'Pi 4 results,,\n\nnote,LATENCY_MS,model\nx,"1,5",a.tflite\n# again\ny,"1200,0",b c.onnx\n',
        b'sep=,\r\x1b[1mmodel\x1b[0m, latency_ms\r a.tflite , 1.5 ms\r"b c.onnx",1.2 s\r',
        b"```\n| model | latency_ms |\n|---|---|\n| a.tflite | 1.5 |\n| b c.onnx | 1,200.0 |\n```",
        b"model,latency_ms\n,(ms)\na.tflite,1.5\nb c.onnx,1.2e3",
    ],
)
def test_tables_as_people_save_them(data):
    Path("t.csv").write_bytes(data)
    assert [row[:2] for row in read_table("t.csv")] == [("a.tflite", 1.5), ("b c.onnx", 1200)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,time\na,1", "no header row"),
        ("model,latency_ms\n", "no rows"),
        ("model,latency_ms\na,1,5", "line 2 has more cells"),
        ("model;latency_us\na;1.234", "line 2: '1.234' could have a decimal mark"),
        ("model,latency_ms\na,1\nb,n/a", "line 3: 'n/a' is not a latency"),
        ("model,latency_ms\na,0", "is not a latency"),
        ("model,latency_ms\na,nan", "is not a latency"),
        ("model,latency_ms\n,3", "names no model"),
    ],
)
def test_tables_that_are_refused(cli, text, cause):
    Path("t.csv").write_text(text)
    assert cause in cli("evaluate", "--predictor", LITERT, "t.csv").error


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    hundredths=st.lists(st.integers(1, 10**8), min_size=1, max_size=5),
    style=st.sampled_from([",.", ";,", ";.", "\t,", "\t."]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_table_reads_back(hundredths, style, ending, encoding):
    rows = [f"é{i}{style[0]}{value // 100}{style[1]}{value % 100:02}" for i, value in enumerate(hundredths)]
    Path("t.csv").write_bytes(ending.join([f"model{style[0]}latency_ms", *rows]).encode(encoding))
    assert [row[:2] for row in read_table("t.csv")] == [(f"é{i}", value / 100) for i, value in enumerate(hundredths)]
