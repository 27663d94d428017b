#!/bin/sh
# Predicts a TFLite and an ONNX file under Pyodide, in Node, and fails unless the latencies are those that Python gives here.
# Run it with edgemeter's environment on the PATH.
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

npm install --silent --no-audit --no-fund --prefix . pyodide@314.0.8
python -m pip install --quiet --target site --only-binary :all: --python-version 3.14 --ignore-requires-python --no-compile \
    --no-warn-conflicts --platform pyemscripten_2026_0_wasm32 numpy msgspec protobuf platformdirs ftfy
cp -r "$root/src/edgemeter" site
mkdir site/onnx  # of which only the generated messages are needed
cp "$(python -c 'import onnx.onnx_ml_pb2 as messages; print(messages.__file__)')" site/onnx
edgemeter example site/model.tflite >/dev/null
edgemeter example site/model.onnx >/dev/null

cat > site/latencies.py <<'END'
from pathlib import Path

import edgemeter

for path in sorted(Path(__file__).parent.glob("model.*")):
    print(path.name, f"{edgemeter.predict(path.read_bytes(), 'cortexA76cpu_tflite21').latency_ms:.12g}")
END
cat > run.mjs <<'END'
import { loadPyodide } from "pyodide";
const pyodide = await loadPyodide();
pyodide.mountNodeFS("/site", "site");
pyodide.runPython("import sys; sys.path.insert(0, '/site'); import latencies");
END
cp -r site/latencies.py site/model.* .
python latencies.py > here.txt
node run.mjs | tee there.txt
diff here.txt there.txt
