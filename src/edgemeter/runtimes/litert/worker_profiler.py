"""Time per kernel from LiteRT's C library, which the Python package ships but does not wrap.

The interface is not stable, and a changed signature can crash, so this only runs in a child process.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import lru_cache
from pathlib import Path
from typing import Any

import ai_edge_litert

_BUILTIN_EVENT, _DELEGATE_EVENT = 2, 8
_ENCLOSING = (b"WHILE", b"IF", b"STABLEHLO_COMPOSITE")  # these span the kernels inside them
_CPU, _WRITE, _HOST_MEMORY = 1, 1, 1
_RANK_BITS = 0x7F
_PADDING = 128  # kernels may read past the end


class _TensorType(ctypes.Structure):
    _fields_ = (("element", c_int), ("rank", c_int), ("dims", c_int * 8), ("rest", c_int * 54))


class _Event(ctypes.Structure):
    _fields_ = (
        ("tag", c_char_p),
        ("kind", c_int),
        ("start", c_uint64),
        ("elapsed_us", c_uint64),
        ("memory", c_size_t * 6),
        ("index", c_uint64),
        ("subgraph", c_uint64),
        ("source", c_int),
    )


class _Library:
    def __init__(self) -> None:
        folder = Path(next(iter(ai_edge_litert.__path__)))
        found = list(folder.glob("libLiteRt.*"))
        if not found:
            raise RuntimeError("this build of ai-edge-litert has no profiler library")
        self.library = ctypes.CDLL(str(found[0]))
        self.environment = self.get("CreateEnvironment", 0, None)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.library, f"LiteRt{name}")(*arguments):
            raise RuntimeError(f"LiteRt{name} failed with status {status}")

    def get(self, name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
        result = kind()
        self.call(name, *arguments, byref(result))
        return result


_library = lru_cache(None)(_Library)


def profile(
    source: str | bytes, options: dict[str, Any], key: str | None, arrays: dict[str, Any], runs: int
) -> list[list[tuple[str, str, float]]]:
    """`arrays` holds the inputs and outputs by name.

    Built-in ops are named `#index`. XNNPACK's kernels have no name but their position.
    """
    api = _library()
    environment = api.environment
    if isinstance(source, str):
        model = api.get("CreateModelFromFile", environment, source.encode(errors="surrogateescape"))
    else:
        model = api.get("CreateModelFromBuffer", environment, source, c_size_t(len(source)))
    compiled = api.get("CreateCompiledModel", environment, model, _options(api, options))
    index, signature = _signature(api, model, key)
    inputs = _buffers(api, compiled, signature, index, "Input", arrays)
    outputs = _buffers(api, compiled, signature, index, "Output", arrays)
    arguments = (compiled, index, c_size_t(len(inputs)), inputs, c_size_t(len(outputs)), outputs)
    profiler = api.get("CompiledModelGetProfiler", compiled)
    results = []
    for _ in range(runs + 1):
        api.call("StartProfiler", profiler)
        api.call("RunCompiledModel", *arguments)
        api.call("StopProfiler", profiler)
        events = (_Event * api.get("GetNumProfilerEvents", profiler, kind=c_int).value)()
        api.call("GetProfilerEvents", profiler, len(events), events)
        kernels = [e for e in events if e.kind in (_BUILTIN_EVENT, _DELEGATE_EVENT) and e.tag not in _ENCLOSING]
        results.append([_row(position, event) for position, event in enumerate(kernels)])
    api.library.LiteRtDestroyCompiledModel(compiled)
    return results[1:]


def _row(position: int, event: _Event) -> tuple[str, str, float]:
    builtin = event.kind == _BUILTIN_EVENT
    name = f"#{event.index}" if builtin else f"xnnpack/{position}"
    return name, event.tag.decode(errors="replace"), event.elapsed_us / 1000


def _options(api: _Library, options: dict[str, Any]) -> Any:
    libc = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    strdup = libc._strdup if os.name == "nt" else libc.strdup
    strdup.restype = c_void_p
    cpu = f"num_threads = {options['threads']}\n" + (
        'kernel_mode = "builtin"\n' if options["delegate"] == "none" else ""
    )
    handle = api.get("CreateOptions")
    api.call("SetOptionsHardwareAccelerators", handle, _CPU)
    # Releases differ in what they call the CPU's options, and ignore the name that they don't know.
    for name, text in (
        ("runtime_options_string", "enable_profiling = true"),
        ("cpu_options", cpu),
        ("xnnpack", cpu),
    ):
        payload = c_void_p(strdup(text.encode()))
        api.call("AddOpaqueOptions", handle, api.get("CreateOpaqueOptions", name.encode(), payload, libc.free))
    return handle


def _signature(api: _Library, model: Any, key: str | None) -> tuple[c_size_t, Any]:
    for index in map(c_size_t, range(api.get("GetNumModelSignatures", model, kind=c_size_t).value)):
        signature = api.get("GetModelSignature", model, index)
        if key is None or api.get("GetSignatureKey", signature, kind=c_char_p).value == key.encode():
            return index, signature
    raise RuntimeError(f"LiteRT's profiling interface does not list the signature {key}")


def _buffers(api: _Library, compiled: Any, signature: Any, index: c_size_t, side: str, arrays: dict[str, Any]) -> Any:
    """Sized by the interpreter's arrays, since the file's shapes may be stale or missing."""
    buffers = []
    for position in map(c_size_t, range(api.get(f"GetNumSignature{side}s", signature, kind=c_size_t).value)):
        tensor = api.get(f"GetSignature{side}TensorByIndex", signature, position)
        array = arrays[api.get("GetTensorName", tensor, kind=c_char_p).value.decode(errors="replace")]
        kind = _TensorType()
        api.call("GetRankedTensorType", tensor, byref(kind))
        if tuple(kind.dims[: kind.rank & _RANK_BITS]) != array.shape:
            kind.rank, kind.dims[: array.ndim] = array.ndim, array.shape
            if side == "Input":
                shape = (c_int * array.ndim)(*array.shape)
                api.call(
                    "CompiledModelResizeInputTensorNonStrict",
                    compiled,
                    index,
                    position,
                    shape,
                    c_size_t(array.ndim),
                )
        size = c_size_t(array.nbytes + _PADDING)
        buffer = api.get("CreateManagedTensorBuffer", api.environment, _HOST_MEMORY, byref(kind), size)
        if side == "Input":
            address = c_void_p()
            api.call("LockTensorBuffer", buffer, byref(address), _WRITE)
            ctypes.memmove(address, array.tobytes(), array.nbytes)
            api.call("UnlockTensorBuffer", buffer)
        buffers.append(buffer)
    return (c_void_p * len(buffers))(*buffers)
