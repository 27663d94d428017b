"""llama.cpp, through its program `llama-bench`."""

from edgemeter.runtimes.runtime import Runtime

RUNTIME = Runtime(
    name="llama.cpp",
    formats=("gguf",),
    delegates=("none", "gpu"),
    default_delegate=None,
    rules=(),
    program="llama-bench",
    driver="edgemeter.runtimes.llama_cpp.driver:LlamaBench",
    where_to_get="Install llama.cpp there, from conda-forge or github.com/ggml-org/llama.cpp",
)
