"""Small language models for tests."""

import json
import os
import shutil
from pathlib import Path

from helpers import need_part

from edgemeter.formats.language.sizes import Sizes
from edgemeter.formats.language.writer import write_gguf

MAC = "m2max-llamacpp-gpu"
SMALL = Sizes("llama", 3, 256, 512, 8, 2, 32, 1000)
MIXTURE = SMALL._replace(architecture="qwen3moe", experts=8, active_experts=2)
_INSTALLED = Path(__file__).resolve().parents[1] / "build" / "llama" / "bin"  # by .ci/run


def llama_tool(name):
    found = shutil.which(name, path=f"{_INSTALLED}{os.pathsep}{os.environ['PATH']}")
    need_part(None if found else f"{name} is missing")
    return found


def gguf_file(sizes=SMALL, recipe="Q4_K_M", path="model.gguf"):
    Path(path).write_bytes(b"".join(write_gguf(sizes, sizes.decoder(recipe))))
    return path


def config(folder="hf", **keys):
    """With the sizes of SMALL, but for `keys`."""
    sizes = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 2}
    sizes |= {"model_type": "llama", "vocab_size": 1000, "intermediate_size": 512}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(sizes | keys))
    return f"hf:{folder}"


def one_billion(folder="hf"):
    """Llama 3.2 1B's sizes."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
    return config(folder, vocab_size=128256, intermediate_size=8192, tie_word_embeddings=True, **sizes)
