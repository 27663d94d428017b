"""The HTML report, in a real Chromium, and the CSV."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import PHONE, conv, need_part, node, onnx_file, weights
from msgspec.structs import replace
from replays import RUN

import edgemeter
from edgemeter.records.results.measurement import Layer

SCRIPT = "<script>alert(1)</script>"
LAYERS = (
    Layer("=1+1", "CONV_2D", 9),
    Layer(SCRIPT, SCRIPT, 10),
    Layer('"><img src=x onerror=alert(2)>', "$x^$</svg>", 0.5),
    Layer("a;@SUM(1)", "-2", 2),
)
MEASURED = edgemeter.Measurement(
    model=f"</title>{SCRIPT}`{SCRIPT}.tflite",
    setup=edgemeter.Setup(device=SCRIPT, threads=1),
    latency_ms=21,
    statistic="median",
    layers=LAYERS,
    warmup_ms=(60, 30),
    samples_ms=(21, 22, 40) * 2000,
    warnings=(f"`{SCRIPT}`",),
)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    need_part(None if (program := shutil.which("chromium")) else "chromium is missing")
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture
def show(browser):
    """Opens a report. At the end, no page may have logged, failed, asked or fetched anything."""
    events = []

    def open_page(results, **options):
        (path,) = edgemeter.report(results, "page.html", format="html")
        page = browser.new_page(**options)
        for kind in ("console", "pageerror"):
            page.on(kind, lambda event: events.append(event))
        page.on("dialog", lambda dialog: (events.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: request.is_navigation_request() or events.append(request))
        page.goto(path.absolute().as_uri())
        return page

    yield open_page
    assert events == []


def test_names_stay_text(show):
    page = show(MEASURED)
    assert page.locator("td.name").all_text_contents() == [layer.name for layer in LAYERS]
    assert page.locator("h1").text_content() == MEASURED.model
    assert (page.locator("script").count(), page.locator("img").count(), page.locator("svg").count()) == (1, 0, 2)
    assert {"$x^$</svg>", "warm-up"} <= set(page.locator("svg text").all_text_contents())


def test_sorting_and_filtering(show):
    page = show(MEASURED)

    def times():
        return page.locator("tr:visible td.latency_ms").all_text_contents()

    page.get_by_role("button", name="latency ms").click()
    assert times() == ["10.000", "9.000", "2.000", "0.500"]
    page.get_by_role("button", name="latency ms").click()
    assert times() == ["0.500", "2.000", "9.000", "10.000"]
    page.get_by_role("searchbox").fill("conv")
    assert (times(), page.locator("output").text_content()) == (["9.000"], "1 of 4")


def saved(cli, path, *command):
    Path(path).write_text(cli(*command, "--json").out)
    return path


@pytest.mark.parametrize("kind", ["Measurement", "Prediction", "Evaluation", "Comparison", "Explanation"])
def test_each_kind_fits_a_phone_in_light_and_dark(cli, show, kind):
    Path("t.csv").write_text(f"model,latency_ms\n{conv('tflite')},2\n{conv('onnx', size=(64, 64))},5\n")
    Path("log").write_text(RUN)
    results, chart = {
        "Measurement": lambda: (MEASURED, "Runs over time"),
        "Prediction": lambda: (saved(cli, "p", "predict", "model.onnx", "--predictor", PHONE), "Time by op type"),
        "Evaluation": lambda: (
            saved(cli, "e", "evaluate", "t.csv", "--predictor", PHONE),
            "Predicted against measured",
        ),
        "Comparison": lambda: ([MEASURED, replace(MEASURED, latency_ms=42)], "B against A, by layer"),
        "Explanation": lambda: (saved(cli, "x", "explain", "log"), None),
    }[kind]()
    inks = []
    for scheme in ("light", "dark"):
        page = show(results, viewport={"width": 360, "height": 700}, color_scheme=scheme)
        assert page.locator(".kind").text_content() == kind
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        text = page.get_by_role("img", name=chart).locator("text").first if chart else page.locator("h1")
        inks.append(text.evaluate(f"each => getComputedStyle(each).{'fill' if chart else 'color'}"))
    assert inks == ["rgb(28, 36, 48)", "rgb(229, 234, 240)"]


def test_csv_cells_are_never_formulas():
    edgemeter.report(MEASURED, "layers.csv", format="csv")
    with open("layers.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["name"], row["op"], row["latency_ms"]) for row in (rows[0], rows[3])] == [
        ("'=1+1", "CONV_2D", "9"),
        ("a;'@SUM(1)", "'-2", "2"),
    ]


def test_refusals(cli):
    Path("log").write_text(RUN)
    assert "--profile" in cli("report", "log", "--format", "csv", "-o", "out.csv").error
    assert "overwrite an input" in cli("report", "log", "--format", "html", "-o", "log").error
    assert cli("report", "log", "--format", "pdf", "-o", "out").status == 2
    Path("p.json").write_text(json.dumps({"kernels": 3}))
    assert "damaged" in cli("report", "p.json", "--format", "html", "-o", "out").error


def hostile(path, layers):
    nodes = [node("MatMul", [f"x{i}", "w"], [f"x{i + 1}"], f"/{SCRIPT}/{i}/MatMul") for i in range(layers)]
    return onnx_file(nodes, {"x0": [1, SCRIPT, 64]}, [f"x{layers}"], {"w": weights(64, 64)}, path)


def test_a_sweep_a_comparison_and_advice(cli, show, browser):
    old, new, dims = hostile("old.onnx", 2), hostile("new.onnx", 3), {SCRIPT: 64}
    sweep = edgemeter.predict(old, PHONE, dims={SCRIPT: [16, 32, 64]})
    page = show(sweep, viewport={"width": 360, "height": 700})
    assert page.locator("article").count() == 1 and page.locator(".view tbody tr").count() == 3
    assert SCRIPT in page.locator("svg text").all_text_contents()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page = show(saved(cli, "c", "compare", old, new, "--predictor", PHONE, "--dim", f"{SCRIPT}=64"))
    assert page.locator(".view td").first.text_content() == f"{SCRIPT}.2".replace("/", ".")
    advice = edgemeter.advise(new, PHONE, dims=dims, max_ms=sweep[-1].latency_ms)
    assert show(advice).locator(".view td").first.text_content() == f"1. {advice.options[0].change}".split(";")[0]
    for result in (sweep, MEASURED):
        (cell := browser.new_page()).set_content(result._repr_html_())
        assert cell.locator("script, img").count() == 0 and SCRIPT in cell.locator("body").text_content()
