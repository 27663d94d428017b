"""Which delegate ran a model, and how much of it, from the messages in `benchmark_model`'s output."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from edgemeter.records.results.measurement import Delegation, Layer
from edgemeter.runtimes.armnn import log as armnn
from edgemeter.runtimes.benchmark_model import op_profile
from edgemeter.runtimes.logs.text import whole, word

_FLAGGED = ("gpu", "nnapi", "npu", "hexagon", "coreml", "xnnpack")  # each has a flag, such as --use_gpu
_REPLACED = re.compile(r"Replacing ([0-9]{1,9}) (?:out of ([0-9]{1,9}) )?node\(s\) with delegate \((\w+)\)")


def delegate_in(
    text: str, flags: Mapping[str, str], layers: list[Layer], warnings: list[str]
) -> tuple[str | None, Delegation | None]:
    """What the log shows was used comes before what the command asked for."""
    unused = re.findall(r"Though (\w+) delegate is (?:explicitly )?applied", text)
    unused += re.findall(r"(GPU|NPU) accelerat(?:or could not be loaded|ion is unsupported)", text)
    unused = [name for name in dict.fromkeys(unused) if f"Though {name}" in text or _is_on(flags, name.lower())]
    if _is_on(flags, "npu") and "dispatch_library_path" not in flags and "Dispatch" not in text:
        unused = list(dict.fromkeys([*unused, "NPU"]))  # it cannot work without that folder
    warnings += (f"the {name} delegate was asked for, but took no op" for name in unused)

    shown, profiled = op_profile.profiled_delegation(layers)
    replaced = [(op_profile.owner_of(name), int(taken), total) for taken, total, name in _REPLACED.findall(text)]
    applied = [name.lower() for name in re.findall(r"[Aa]pplied (\w+) delegate", text)]
    used = [*applied, *(name for name, *_ in replaced if name), *filter(None, [shown])]
    used.sort(key="xnnpack".__eq__)  # it takes what the others leave
    asked = ["external"] if flags.get("external_delegate_path") else [name for name in _FLAGGED if _is_on(flags, name)]
    default = ["xnnpack"] if "Created TensorFlow Lite XNNPACK delegate" in text else []
    is_old = "Average inference timings" in text and "Loaded model" in text  # those builds say what they apply
    likely = [name for name in ([] if is_old else asked + default) if name.upper() not in map(str.upper, unused)]
    if not (delegate := next(iter(used + likely), None)):
        if unused:
            return "none", Delegation(0, {}, {}, 0)
        would_show = is_old or (layers and "Regular Benchmark Runs" in text)
        return "none" if would_show or flags.get("use_xnnpack", "").lower() in ("false", "0") else None, None
    if delegate in ("gpu", "npu") and delegate not in used and "BENCHMARK RESULTS" in text:
        warnings.append(f"only the command says that the {delegate} ran it; add --use_profiler=true for proof")
    if others := [name for name in dict.fromkeys(used) if name != delegate]:
        warnings.append(f"ops that the {delegate} delegate left went to the {' and '.join(others)} delegate")
    counts = next(((taken, int(total or 0)) for name, taken, total in replaced if name in (delegate, None)), (0, 0))
    found = _coverage(text, delegate, profiled or Delegation(None, {}, {}), *counts)
    return delegate, None if found == Delegation(None, {}, {}) else found


def _is_on(flags: Mapping[str, str], delegate: str) -> bool:
    return flags.get(f"use_{delegate}", "").lower() in ("true", "1")


def _coverage(text: str, delegate: str, found: Delegation, taken: int, total: int) -> Delegation:
    """`found` is what the op profile shows. `taken` and `total` are the runtime's counts of ops, or 0."""
    verdict = word(rf"(?i)applied {delegate} delegate(.*)", text) or ""
    partitions = whole(r"w/ # delegate kernels", verdict)
    left = total - taken if total else found.fallback_ops
    refused: dict[str, int | None] = armnn.refused_ops(text) if delegate == "external" else {}
    if delegate == "gpu":
        reasons = word(r"operations are not supported by .*\n((?:.*\b[A-Z][A-Za-z0-9_ ]+: .*\n)+)", text) or ""
        refused = dict.fromkeys(re.findall(r"(?m)^(?:ERROR: )?(?:CUSTOM )?(?!ERROR|INFO|VERBOSE)([A-Z]\w+): ", reasons))
        taken = whole(r"# operations will run on the GPU", text) or taken
        left = whole(r"the remaining # on the CPU", text) or left
        partitions = partitions or whole("Created # GPU delegate k", text)
    took_nothing = delegate == "gpu" and "No operations will run on the GPU" in text
    return replace(
        found,
        partitions=partitions or found.partitions or (1 if total and not left else None),
        fallback=refused | found.fallback,
        delegated_ops=0 if took_nothing else taken or None,
        fallback_ops=0 if "completely" in verdict else left,
    )
