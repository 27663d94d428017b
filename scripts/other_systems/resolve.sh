#!/usr/bin/env bash
# Resolves the base install from wheels alone, for each system that people predict on. Needs uv.
set -euo pipefail
cd "$(dirname "$0")/../.."

# The Macs are on macOS 14.
for system in aarch64-manylinux_2_28 aarch64-apple-darwin x86_64-apple-darwin x86_64-pc-windows-msvc; do
  for python in 3.11 3.13; do
    found=$(MACOSX_DEPLOYMENT_TARGET=14.0 uv pip compile --quiet --no-header --no-annotate --only-binary :all: \
      --python-platform "$system" --python-version "$python" pyproject.toml)
    echo "$system, Python $python:" $(grep -E '^(ai-edge-litert|onnxruntime)==' <<< "$found")
  done
done
