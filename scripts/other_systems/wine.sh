#!/usr/bin/env bash
# Runs edgemeter in Windows' Python under Wine. Its times say nothing of real hardware.
# Needs micromamba, uv, Debian's wine and wine64, and `python3 dev.py test` run once.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=${1:-$PWD/build/wine}

if [ ! -x "$root/emulated" ]; then
  CONDA_OVERRIDE_WIN=10 micromamba create -q -y -p "$root" --platform win-64 --no-pyc -c conda-forge python=3.11
  uv pip install --quiet --python .venv/bin/python --python-platform x86_64-pc-windows-msvc --only-binary :all: \
    --target "$root/Lib/site-packages" -r pyproject.toml
  cat > "$root/emulated" <<END
#!/bin/sh
export WINEPREFIX="$root/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b" WINEPATH="$root/Library/bin"
exec wine "$root/python.exe" "\$@"
END
  chmod +x "$root/emulated"
fi
.venv/bin/python scripts/other_systems/exercise.py "$root/emulated"
