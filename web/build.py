"""Build the static site, and serve it on loopback."""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import markupsafe

import edgemeter

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build"
PACKAGE = Path(edgemeter.__file__).parent

PYODIDE = "pyodide@314.0.8"
WHEELS = "--python-version 3.14 --platform pyemscripten_2026_0_wasm32 --only-binary :all: --ignore-requires-python"
PYODIDE_FILES = ("pyodide.mjs", "pyodide.asm.mjs", "pyodide.asm.wasm", "python_stdlib.zip", "pyodide-lock.json")
UNUSED_FOLDERS = {"__pycache__", "tests", "test", "include", "bin", "backend", "f2py"}
UNUSED_ENDINGS = {".pyi", ".h", ".c", ".cc", ".a", ".pxd", ".proto"}
UNUSED_PACKAGES = ("cli", "prepare", "training", "farms")  # of edgemeter
STYLES = ("page.css", "decision.css")


def downloaded():
    """A folder with Pyodide and the wheels, which later builds use again."""
    wanted = PYODIDE + WHEELS + (HERE / "requirements.txt").read_text()
    folder = BUILD / f"web-parts-{hashlib.sha256(wanted.encode()).hexdigest()[:12]}"
    if folder.exists():
        return folder
    if not (npm := shutil.which("npm")):
        sys.exit("The site's Python comes from npm, which is not installed. Install Node.js.")
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        parts = Path(scratch, "parts")
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile", *WHEELS.split()]
        run(*pip, "--target", parts / "python", "--requirement", HERE / "requirements.txt")
        run(npm, "pack", "--silent", "--ignore-scripts", "--pack-destination", scratch, PYODIDE)
        with tarfile.open(next(Path(scratch).glob("*.tgz"))) as archive:
            for name in PYODIDE_FILES:
                (parts / name).write_bytes(archive.extractfile(f"package/{name}").read())
        parts.rename(folder)
    return folder


def run(*command):
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
        sys.exit("The site's parts could not be downloaded. Check the network, and try again.")


def python_files(parts):
    """Each file, with its place among the site's packages."""
    markup = Path(markupsafe.__file__).parent  # it has no wheel for WebAssembly, and works without its C module
    yield from ((path, path.relative_to(markup.parent)) for path in sorted(markup.glob("*.py")))
    for folder, root in ((parts / "python", None), (HERE / "python", None), (PACKAGE, PACKAGE.parent)):
        for path in sorted(folder.rglob("*")):
            place = path.relative_to(root or folder)
            is_unused = path.suffix in UNUSED_ENDINGS or UNUSED_FOLDERS.intersection(place.parts)
            if path.is_file() and not is_unused and not (root and place.parts[1] in UNUSED_PACKAGES):
                yield path, place


def build(target):
    parts = downloaded()
    shutil.copytree(HERE / "site", target, dirs_exist_ok=True)
    (target / "pyodide").mkdir(exist_ok=True)
    for name in PYODIDE_FILES:
        shutil.copy(parts / name, target / "pyodide")
    for name in STYLES:
        shutil.copy(PACKAGE / "reports" / "templates" / name, target)
    with zipfile.ZipFile(target / "packages.zip", "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path, place in python_files(parts):
            archive.write(path, place)
    (target / "example.onnx").unlink(missing_ok=True)
    edgemeter.example(target / "example.onnx")
    large = ("packages.zip", "pyodide/pyodide.asm.wasm", "pyodide/python_stdlib.zip")
    (target / "sizes.json").write_text(json.dumps({name: (target / name).stat().st_size for name in large}))


def size_of(site):
    return sum(path.stat().st_size for path in site.rglob("*") if path.is_file())


class Handler(SimpleHTTPRequestHandler):
    extensions_map = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}

    def log_message(self, *_):
        pass


def server_for(site, port=0):
    return ThreadingHTTPServer(("127.0.0.1", port), partial(Handler, directory=site))


def main():
    parser = argparse.ArgumentParser(prog="python3 dev.py web", description=__doc__)
    parser.add_argument("--no-serve", action="store_true", help="Only build it.")
    parser.add_argument("--port", type=int, default=0, help="By default, any that is free.")
    options = parser.parse_args()
    build(site := BUILD / "web")
    print(f"The site is in {site}: {size_of(site) / 2**20:.0f} MB", flush=True)
    if options.no_serve:
        return
    try:
        with server_for(site, options.port) as server:
            print(f"Open http://127.0.0.1:{server.server_port}/ and stop it with Ctrl-C", flush=True)
            server.serve_forever()
    except KeyboardInterrupt:
        pass
    except (OSError, OverflowError) as error:
        sys.exit(f"Port {options.port} cannot be used ({error}). Give another --port.")


if __name__ == "__main__":
    main()
