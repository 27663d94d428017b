"""The passes that turn a model's ops into a runtime's kernels, and the Dialect that puts them in order."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from edgemeter.graph.ops import Op
from edgemeter.lowering.images import propagate_layout
from edgemeter.lowering.kernel_graph import KernelGraph, Rules
from edgemeter.lowering.layout import Layouts
from edgemeter.lowering.rules.qdq import stays_signed
from edgemeter.lowering.rules.table import apply


class Cut(NamedTuple):
    """Where a block lies in its model. It has one input and one output, and no kernel for the call."""

    follows: bool = False  # another block makes its input
    layout: str | None = None  # of that input
    continues: bool = False  # another block reads its output


class Converter(NamedTuple):
    """What a model in another format goes through on its way to a runtime."""

    rules: Rules
    channels_last: bool  # in the images that it writes
    rewrite: str | None = None  # "module:function", from the model's Graph to that of the file, before any rule


class LowerOptions(msgspec.Struct, frozen=True, gc=False):
    skip: frozenset[str] = frozenset()  # ops to set aside, by type or name, in lower case
    converter: Converter | None = None
    precision: str | None = None  # that a float model is quantized to
    cut: Cut | None = None  # None: the Graph is a whole model


Pass = Callable[[KernelGraph, LowerOptions], None]


class Dialect(NamedTuple):
    """What the runtimes of one family have in common. What each of them fuses is found out, and stored as its rules."""

    passes: tuple[Pass, ...]
    converter: Converter | None = None
    own_probes: frozenset[str] = frozenset()  # the generators and rules that a build tries only on this family
    kernel_names: Mapping[str, str] = {}  # what its profiles call the kernels that some probes count


def quantizer(rewrites: Mapping[str, Callable[[KernelGraph], None]]) -> Pass:
    """From a rewrite for each precision. One that is missing changes nothing."""

    def quantize(graph: KernelGraph, options: LowerOptions) -> None:
        if rewrite := rewrites.get(options.precision or ""):
            rewrite(graph)

    return quantize


def fuse_qdq(graph: KernelGraph, options: LowerOptions) -> None:
    if "qdq:conv" in graph.rules and Op.DEQUANTIZE in graph.ops:
        graph.signed = stays_signed(graph)
        apply(graph, "qdq", graph.kernels)


def fuse_chains(graph: KernelGraph, options: LowerOptions) -> None:
    apply(graph, "chain", reversed(graph.kernels))  # so that a long chain is found before one inside it


def convert(graph: KernelGraph, options: LowerOptions) -> None:
    if options.converter:
        apply(graph, "convert", graph.kernels.copy())
        graph.sort()
        propagate_layout(graph, to_last=options.converter.channels_last)


def fuse_prologues(graph: KernelGraph, options: LowerOptions) -> None:
    apply(graph, "simplify", graph.kernels)
    apply(graph, "prologue", graph.kernels)


def fuse_epilogues(graph: KernelGraph, options: LowerOptions) -> None:
    """Layouts are chosen along the way, since what a convolution can fuse depends on its layout."""
    if layouts := Layouts.under(graph):
        is_last = not (options.cut and options.cut.continues)
        apply(graph, "epilogue", layouts.placing(graph.kernels.copy(), restores=is_last))
    else:
        apply(graph, "epilogue", graph.kernels)


FUSION = fuse_qdq, fuse_chains, convert, fuse_prologues, fuse_epilogues
