"""Applying any mix of edits to one Graph."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from edgemeter.editing.axes import Axes
from edgemeter.editing.constraints import axes_of
from edgemeter.editing.lengths import lengths_of, propagated, sides_of
from edgemeter.editing.resizing import editable, obstacle_to_editing, resized
from edgemeter.editing.rewiring import Block, residual_blocks, with_relu, without
from edgemeter.editing.widths import Group, width_groups
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError


class Edit(NamedTuple):
    lengths: tuple[int, ...] = ()  # the new sides of the image, or the new length of the sequence
    width: float = 1.0  # the share of the channels that stays
    layers: frozenset[str] = frozenset()  # by name, those whose width changes. None of them: all
    multiple: int = 0  # that widths are rounded to
    dropped: tuple[str, ...] = ()  # blocks
    relu: bool = False


class _Form:
    """The Graph with one set of ops, and what is known of its sizes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def axes(self) -> Axes:
        return axes_of(self.graph)

    @cached_property
    def groups(self) -> list[Group]:
        return width_groups(self.graph, self.axes)

    @cached_property
    def sides(self) -> list[int]:
        return sides_of(self.graph, self.axes)

    def with_lengths(self, lengths: tuple[int, ...]) -> dict[int, int] | None:
        numbers = self.sides or lengths_of(self.graph, self.axes)
        given = dict(zip(numbers, lengths if self.sides else lengths * len(numbers), strict=True))
        return propagated(self.graph, self.axes, given)

    def units(self, edit: Edit) -> list[tuple[Group, int]]:
        """The groups that change, each with its new unit."""
        found = []
        for group in self.groups:
            is_chosen = not edit.layers or group.layers[0].name in edit.layers
            share = edit.width if is_chosen else 1.0
            unit = group.narrowed(share) if share != 1 else group.unit
            if edit.multiple and abs((near := group.nearest(share, edit.multiple)) / unit - 1) <= 0.25:
                unit = near
            found += [(group, unit)] if unit != group.unit else []
        return found


class Editor:
    def __init__(self, graph: Graph) -> None:
        """`graph` has no `obstacle_to_editing`."""
        self.plain = _Form(editable(graph))
        self._forms: dict[tuple[tuple[str, ...], bool], _Form] = {((), False): self.plain}

    @cached_property
    def blocks(self) -> dict[str, Block]:
        return {block.name: block for block in residual_blocks(self.plain.graph)}

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """As the model has them."""
        form = self.plain
        return tuple(form.axes.sizes[side] for side in form.sides or lengths_of(form.graph, form.axes)[:1])

    def apply(self, edit: Edit) -> Graph | None:
        """None if the model can't take the edit."""
        if (key := (edit.dropped, edit.relu)) not in self._forms:
            graph = without(self.plain.graph, [self.blocks[name] for name in edit.dropped])
            self._forms[key] = _Form(with_relu(graph) if edit.relu else graph)
        form = self._forms[key]
        if not (edit.lengths or edit.width != 1 or edit.multiple):
            return form.graph
        sizes = form.with_lengths(edit.lengths) if edit.lengths else {}
        if sizes is None:
            return None
        for group, unit in form.units(edit) if edit.width != 1 or edit.multiple else ():
            for dimension in group.dimensions:
                sizes[dimension], rest = divmod(sizes.get(dimension, form.axes.sizes[dimension]) * unit, group.unit)
                if rest:
                    return None
        return resized(form.graph, form.axes, sizes) if sizes else None


def at_lengths(graph: Graph, lengths: tuple[int, ...]) -> Graph:
    """As if it were made for an image of these sides, or a sequence of this length. One number serves every side."""
    obstacle = "it generates tokens" if graph.decoder or graph.encoder_decoder else obstacle_to_editing(graph)
    editor = None if obstacle else Editor(graph)
    if editor is None or not editor.lengths:
        cause = f"its input cannot be resized, since {obstacle or 'it is no image or sequence'}"
        raise EdgemeterError(graph.name, cause, "Export it at the other size")
    old = editor.lengths
    new = lengths * len(old) if len(lengths) == 1 else lengths
    before, after = ("x".join(map(str, each)) for each in (old, new))
    if len(new) != len(old) or (found := editor.apply(Edit(lengths=new))) is None:
        cause = f"its layers cannot follow its input from {before} to {after}"
        raise EdgemeterError(graph.name, cause, "Give --resize a size that its strides divide, or export it again")
    return replace(found, notes=[*graph.notes, f"its input was resized from {before} to {after}"])
