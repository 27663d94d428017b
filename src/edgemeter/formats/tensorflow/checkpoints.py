"""Where the files of a TensorFlow checkpoint are."""

import glob
import os
import re

from edgemeter.records.files import read_text


def checkpoint_prefix(path: str) -> str:
    return re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)


def checkpoint_files(prefix: str) -> list[str]:
    return [path for ending in ("", ".index", ".data-*") for path in glob.glob(glob.escape(prefix) + ending)]


def latest_checkpoint(folder: str) -> str | None:
    """The state file holds the path from training, of which only the last part still holds."""
    state = os.path.join(folder, "checkpoint")
    if os.path.isfile(state) and (found := re.search(r'(?m)^model_checkpoint_path:\s*"(.+)"', read_text(state))):
        prefix = os.path.join(folder, re.split(r"[\\/]", found[1])[-1])
        if os.path.isfile(prefix + ".index") or os.path.isfile(prefix):
            return prefix
    indexes = [name for name in os.listdir(folder) if name.endswith(".index")]
    return os.path.join(folder, checkpoint_prefix(indexes[0])) if len(indexes) == 1 else None
