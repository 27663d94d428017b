"""The site's size and speed in Chromium, large files, and its answers for the real models beside the command's."""

import argparse
import csv
import io
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import edgemeter
from edgemeter.formats.language.header import read_header
from edgemeter.formats.language.writer import write_gguf

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from decoders import SMALL  # noqa: E402
from visiting import Visit, chromium, served, web_build  # noqa: E402

MOST_MB, MOST_RATIO, ROUNDS = 45, 5, 5
missed = []


def page_seconds(visit, path):
    """From choosing the file to its table."""
    visit.page.evaluate("document.querySelector('#answer').replaceChildren()")
    visit.page.set_input_files("#picker", [])
    start = time.perf_counter()
    visit.page.set_input_files("#picker", path)
    visit.page.wait_for_selector("#answer details, #error:not([hidden])")
    seconds = time.perf_counter() - start
    visit.settle()
    return seconds


def command(folder, *words):
    line = [sys.executable, "-m", "edgemeter", *words]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, check=False)


def speed(visit, path):
    pages, commands = [], []
    for _ in range(ROUNDS):
        pages.append(page_seconds(visit, path))
        start = time.perf_counter()
        command(path.parent, "predict", path.name, "--on", "*")
        commands.append(time.perf_counter() - start)
    ratio = statistics.median(a / b for a, b in zip(pages, commands, strict=True))
    first, usual, theirs = pages[0], statistics.median(pages), statistics.median(commands)
    print(
        f"{path.name}: the page {usual:.1f} s ({first:.1f} s at first), the command {theirs:.1f} s; ratio {ratio:.1f}"
    )
    if max(ratio, first / theirs) > MOST_RATIO:
        missed.append("the speed")


def is_as_the_command(visit, path):
    if visit.error:
        return visit.error in command(path.parent, "predict", path.name, "--on", "pi5").stderr
    result = command(path.parent, *shlex.split(visit.page.text_content("#command"))[1:], "--json")
    theirs = {each["device"]: each["latency_ms"] for each in map(json.loads, result.stdout.splitlines()[::-1])}
    ours = {row["device"]: float(row["latency_ms"]) for row in csv.DictReader(io.StringIO(visit.saved("csv")))}
    return ours.keys() == theirs.keys() and all(abs(ours[key] / theirs[key] - 1) < 1e-5 for key in ours)


def large_gguf(path):
    """An 8B model's header, and then a hole as long as its weights."""
    sizes = SMALL._replace(layers=32, hidden=4096, ffn=14336, heads=32, kv_heads=8, head_size=128, vocabulary=128256)
    head = next(write_gguf(sizes, sizes.decoder("Q5_K_M")))
    path.write_bytes(head)
    os.truncate(path, read_header(head).size)
    return path


def large_files(visit, paths):
    for path in paths:
        seconds = page_seconds(visit, path)
        is_same = not visit.error and is_as_the_command(visit, path)
        print(f"{path.name}, {path.stat().st_size / 2**20:,.0f} MB: {seconds:.1f} s; as the command: {is_same}")
        missed.extend([path.name] * (not is_same))


def real_models(visit):
    visit.ask(on="pi5")
    same = asked = 0
    for path in sorted(
        each for kind in ("onnx", "tflite") for each in (ROOT.parent / "shared/models" / kind).iterdir()
    ):
        visit.give(path)
        if not visit.error and visit.page.is_visible("#free"):
            asked += 1
        elif is_as_the_command(visit, path):
            same += 1
        else:
            print(f"  {path.name} differs: {visit.error}")
    print(f"real models: {same} have the command's latency or its error, and {asked} ask for sizes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "build/benchmarks/quantizing")
    parser.add_argument("--picture", type=Path, help="Save the README's screenshot here.")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    mobilenet, resnet = (options.folder / f"{x}.float.onnx" for x in ("mobilenetv2_100.ra_in1k", "resnet50.a1_in1k"))
    for path in (each for each in (mobilenet, resnet) if not each.exists()):
        edgemeter.convert(f"timm:{path.name.removesuffix('.float.onnx')}", path)
    web_build.build(site := ROOT / "build" / "web")
    print(f"the site has {(size := web_build.size_of(site) / 2**20):.1f} MB")
    missed.extend(["the size"] * (size > MOST_MB))
    with chromium() as browser, served(site) as address, tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        visit = Visit(browser, address, viewport={"width": 1200, "height": 700})
        visit.settle()
        print(f"it loads in {time.perf_counter() - start:.1f} s, from loopback")
        speed(visit, mobilenet)
        large_files(visit, [resnet, large_gguf(Path(folder, "8b.gguf"))])
        if options.picture:
            visit.give({"name": "mobilenet_v2.onnx", "mimeType": "", "buffer": mobilenet.read_bytes()})
            visit.ask(on="galaxy-s25, pixel4, pi5, pi4, jetson-nano, stm32h747", budget="60", unit="fps")
            visit.page.screenshot(path=options.picture)
        real_models(visit)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
