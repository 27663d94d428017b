"""Where a predictor is stored when it is given no file."""

import re
from pathlib import Path

from edgemeter.predictor.catalogue import store_folder
from edgemeter.predictor.file import SUFFIX
from edgemeter.runtimes.target import Target


def default_path(target: Target) -> Path:
    """Where the predictor for `target` is stored."""
    parts = [target.device.name, target.runtime.name]
    if target.delegate != target.runtime.default_delegate:
        parts.append(f"delegate_{target.delegate}")
    if target.threads > 1:
        parts.append(f"{target.threads}threads")
    if target.cpus:
        parts.append("cpus" + "_".join(map(str, target.cpus)))
    if target.frequency:
        parts.append(f"clock_{target.frequency}")
    return store_folder() / (re.sub(r"[^\w-]+", "_", "-".join(parts)) + SUFFIX)
