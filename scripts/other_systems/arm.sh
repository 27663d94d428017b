#!/usr/bin/env bash
# Runs edgemeter on aarch64 under qemu-user, here and as the worker over ssh. Its times say nothing of real hardware.
# Needs micromamba, uv, sshd, Debian's qemu-user-static and libc6-arm64-cross, and `python3 dev.py test` run once.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=${1:-$PWD/build/arm}

if [ ! -d "$root/lib/python3.11/site-packages/numpy" ]; then
  CONDA_OVERRIDE_GLIBC=2.36 micromamba create -q -y -p "$root" --platform linux-aarch64 --no-pyc -c conda-forge python=3.11 libstdcxx libgomp
  uv pip install --quiet --python .venv/bin/python --python-platform aarch64-manylinux_2_36 --only-binary :all: \
    --target "$root/lib/python3.11/site-packages" -r pyproject.toml
  .venv/bin/python -m compileall -qq "$root/lib/python3.11" || true
fi

# The runtimes crash on an x86 machine's /proc/cpuinfo, so qemu shows them that of a Cortex-A76.
mkdir -p "$root/sysroot/proc"
ln -sfn /usr/aarch64-linux-gnu/lib "$root/sysroot/lib"
for core in $(seq 0 $(($(nproc --all) - 1))); do
  printf '%s\t: %s\n' processor "$core" Features 'fp asimd fphp asimdhp asimddp' 'CPU implementer' 0x41 \
    'CPU architecture' 8 'CPU variant' 0x4 'CPU part' 0xd0b 'CPU revision' 1
  echo
done > "$root/sysroot/proc/cpuinfo"
# With -0, Python starts its own children through this script too.
cat > "$root/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu cortex-a76 -L "$root/sysroot" -E LD_LIBRARY_PATH="$root/lib" -0 "\$0" "$root/bin/python3.11" "\$@"
END
chmod +x "$root/bin/emulated"
.venv/bin/python scripts/other_systems/exercise.py --over-ssh "$root/bin/emulated"
