"""The static site, in a real browser, against the command."""

import csv
import io
import shlex
import shutil
from pathlib import Path

import pytest
from decoders import config, gguf_file
from helpers import conv, need_part, node, onnx_file, weights
from visiting import Visit, chromium, served, web_build

import edgemeter

HOSTILE = "=<img src=x onerror=alert(1)>'\"$(x)`"
NCNN = "7767517\n2 2\nInput in 0 1 x 0=64 1=64 2=8\nConvolution conv 1 1 x y 0=16 1=3 5=1 6=1152\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    for program in ("chromium", "npm"):
        need_part(None if shutil.which(program) else f"{program} is missing")
    web_build.build((folder := tmp_path_factory.mktemp("host")) / "any path")
    with chromium() as browser, served(folder) as address:
        found = Visit(browser, f"{address}any%20path/#on=pi5&budget=30&unit=fps")
        found.settle()
        found.first = {name: found.page.input_value(f"[name={name}]") for name in ("on", "budget", "unit")}
        yield found


@pytest.fixture
def visit(site):
    """With an empty form. Nothing may fail, and every request is a plain one for a file of the site."""
    site.page.set_viewport_size({"width": 1200, "height": 800})
    site.page.evaluate("location.hash = 'on=pi5,pi4'")
    site.settle()
    yield site
    assert site.faults == []
    assert {(each.method, each.url.startswith(site.address.partition("#")[0])) for each in site.requests} == {
        ("GET", True)
    }


def table_of(visit):
    return list(csv.DictReader(io.StringIO(visit.saved("csv"))))


def assert_as_the_command(visit, cli):
    """The page's table has each device's best line of the command that the page gives."""
    assert not visit.error
    result = cli(*shlex.split(visit.page.text_content("#command"))[1:], "--json")
    best = {(each["device"], each["model"]): each for each in result.records[::-1]}
    rows = table_of(visit)
    assert result.status in (0, 3) and len(rows) == len(best) == visit.page.locator("summary .line").count()
    for row in rows:
        theirs = best[row["device"], row["model"].split(", ")[0]]
        assert (row["predictor"], row["verdict"] or None) == (theirs["predictor"], theirs["verdict"])
        for key in ("latency_ms", "low_ms", "high_ms", "memory_mb"):
            assert float(row[key]) == pytest.approx(theirs[key], rel=1e-5)
    return rows


def test_the_address_keeps_the_devices_and_the_budget(site, visit):
    assert site.first == {"on": "pi5", "budget": "30", "unit": "fps"}
    visit.give(conv("onnx"))
    visit.ask(on="galaxy s25", budget="0,5", unit="ms")
    assert visit.page.url.endswith("#on=galaxy+s25&budget=0%2C5&unit=ms")
    assert "--max-ms 0.5" in visit.page.text_content("#command")


def test_the_example_is_shown_on_every_device(visit, cli):
    while (remove := visit.page.locator("#models li button:visible")).count():
        remove.first.press("Enter")
        visit.settle()
    visit.page.press("#example", "Enter")
    visit.page.wait_for_selector("#answer details")
    visit.ask(on="", budget="5")
    edgemeter.example("example.onnx")
    rows = assert_as_the_command(visit, cli)
    assert len(rows) > 100 and {"fits", "over"} <= {row["verdict"] for row in rows}
    marks = visit.page.locator("summary .mark").all_text_contents()
    assert all(mark.strip(" ✓≈?✕") for mark in marks) and "✕ too large" in marks
    visit.ask(kind="iPhone")
    assert all("iPhone" in row["product"] for row in assert_as_the_command(visit, cli))


def pte_file():
    import torch

    edgemeter.convert(edgemeter.TorchModel(torch.nn.Conv2d(8, 8, 3), torch.ones(1, 8, 32, 32)), "model.pte")
    return "model.pte"


@pytest.mark.parametrize(
    "make",
    [
        lambda: conv("tflite", precision="int8"),
        lambda: (Path("model.param").write_text(NCNN), "model.param")[1],
        pte_file,
        gguf_file,
        lambda: (config("."), "config.json")[1],
    ],
    ids=["tflite", "ncnn", "pte", "gguf", "config"],
)
def test_each_format_gives_the_commands_figures(visit, cli, make):
    visit.give(make())
    visit.ask(on="")
    rows = assert_as_the_command(visit, cli)
    if make is pte_file:  # no predictor is for its own runtime
        assert all("tflite" in row["predictor"] or "litert" in row["predictor"] for row in rows)
        assert set(visit.page.locator("summary .mark").all_text_contents()) == {"? unproven"}
    assert rows


def test_another_precision_and_size(visit, cli):
    visit.give(conv("onnx", size=(64, 64)))
    before = table_of(visit)
    visit.ask(precision="int8", resize="32")
    assert float(assert_as_the_command(visit, cli)[0]["latency_ms"]) < float(before[0]["latency_ms"]) / 2


def test_free_dimensions_are_asked_for(visit, cli):
    """The last op's shape comes from the onnx package, which the page has too."""
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Einsum", ["h", "h"], ["y"], equation="bij,bkj->bik")]
    visit.give(onnx_file(nodes, {"x": [1, "sequence", 64]}, constants={"w": weights(64, 64)}))
    assert visit.page.is_hidden("#result") and not visit.error
    visit.page.keyboard.type("48")
    visit.page.wait_for_selector("#result")
    assert "sequence=48" in assert_as_the_command(visit, cli)[0]["model"]


def test_two_files_compare(visit, cli):
    visit.give(conv("onnx", channels=64, path="a.onnx"))
    visit.give(conv("onnx", channels=16, path="b.onnx"), button="[data-choose=beside]")
    assert len(assert_as_the_command(visit, cli)) == 4
    assert visit.page.text_content(".headline").split() == ["B", "is", "faster", "on", "2", "of", "2", "devices"]
    inset = visit.open_row("pi5").locator(".inset")
    found = edgemeter.compare("a.onnx", "b.onnx", inset.locator("code").text_content())
    assert f"{found.ratio - 1:+.1%}, faster" in inset.text_content()


@pytest.mark.parametrize("is_language", [False, True])
def test_a_missed_budget_offers_advice(visit, cli, is_language):
    visit.give(gguf_file(recipe="Q8_0") if is_language else conv("onnx", size=(128, 128)))
    visit.ask(on="pi5")
    speed = float(table_of(visit)[0]["decode_tokens_per_s" if is_language else "fps"])
    visit.ask(budget=f"{1.1 * speed:.0f}", unit="tokens/s" if is_language else "fps")
    assert visit.page.locator(".curves").count() == is_language
    row = visit.open_row("pi5")
    assert "within 10%" in row.locator(".trust").text_content()
    row.locator("[data-advise]").press("Enter")
    (found,) = cli(*shlex.split(row.locator(".command").text_content())[1:], "--json").records
    assert found["options"] and found["options"][0]["change"].split("; ")[0] in row.locator(".inset").text_content()


def test_a_broken_file_and_then_a_good_one(visit, cli):
    data = Path(conv("tflite")).read_bytes()
    Path("cut.tflite").write_bytes(data[: len(data) // 2])
    Path("empty.onnx").write_bytes(b"")
    Path("cut.gguf").write_bytes(Path(gguf_file()).read_bytes()[:-999])
    with open("huge.onnx", "wb") as file:
        file.write(Path(conv("onnx")).read_bytes())
        file.truncate(3 << 30)
    for name in ("cut.tflite", "empty.onnx", "cut.gguf", "huge.onnx"):
        visit.give(name)
        assert f"error: {visit.error}" == cli("predict", name, "--on", "pi5").err.strip()
    visit.give("model.tflite")
    assert_as_the_command(visit, cli)
    visit.ask(on="no such thing")
    assert "no device has this name" in visit.error and visit.page.is_hidden("#result")
    visit.ask(on="pi5", budget="soon")
    assert "'soon' is not a number" in visit.error


def test_names_stay_text_on_the_page_and_in_what_is_saved(visit, cli):
    nodes = [node("MatMul", ["x", "w"], ["h"], f"{HOSTILE}/a/b"), node(HOSTILE, ["h"], ["y"], HOSTILE, domain="acme")]
    visit.give(onnx_file(nodes, {"x": [1, HOSTILE, 64]}, constants={"w": weights(64, 64)}, path=f"{HOSTILE}.onnx"))
    visit.page.keyboard.type("1,8,64")
    visit.page.wait_for_selector("#result")
    assert HOSTILE[:-1] in visit.open_row("pi5").text_content() and HOSTILE in visit.page.text_content("#models")
    assert visit.page.locator("img").count() == 0 and "<img" not in visit.saved("report")
    assert shlex.split(visit.page.text_content("#command"))[2] == f"{HOSTILE}.onnx"
    assert table_of(visit)[0]["model"] == f"'{HOSTILE}.onnx"


def test_the_saved_report_is_the_summary_that_the_command_writes(visit, cli):
    visit.give(conv("onnx", size=(64, 64)))
    visit.ask(budget="3")
    Path("found.json").write_text(cli(*shlex.split(visit.page.text_content("#command"))[1:], "--json").out)
    edgemeter.report("found.json", "page.html", format="html")
    ours, theirs = (
        text.split("<article")[1].split("</article>")[0]
        for text in (visit.saved("report"), Path("page.html").read_text())
    )
    assert ours == theirs and "3 ms" in ours and "within 10%" in ours


def test_it_fits_a_phone(visit):
    visit.give(conv("onnx", path="a_model_with_a_long_name_and_no_place_to_break_it_at_all.onnx"))
    visit.ask(budget="0.1")
    visit.open_row("pi4")
    visit.page.set_viewport_size({"width": 340, "height": 700})
    assert visit.page.evaluate("document.documentElement.scrollWidth") <= 340
