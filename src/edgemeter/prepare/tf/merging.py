"""Joining the partitions that TensorFlow cuts a graph into, one for each device."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from edgemeter.formats.tensorflow.ends import Ends, data_inputs, producer
from edgemeter.formats.tensorflow.files import new_meta
from edgemeter.prepare.checking import Reference, Sample, take_reference
from edgemeter.prepare.tf import edges
from edgemeter.prepare.tf.diffing import differences
from edgemeter.prepare.tf.document import Document
from edgemeter.prepare.tf.edges import become, fresh_name, nodes_by_name, plain, set_inputs, tensor_name
from edgemeter.prepare.tf.session import as_arrays, running, start_session
from edgemeter.records.errors import EdgemeterError, RunError

_SENDS, _RECEIVES = ("_Send", "_HostSend"), ("_Recv", "_HostRecv")
_DEVICES = ("send_device", "recv_device")


def merge(parts: Sequence[Document], *, keep_devices: bool) -> Document:
    whole = _joined(parts)
    graph_def = whole.graph_def
    pacers = {node.name for node in graph_def.node if "_cloop" in node.name}  # they turn a loop on another device
    for node in graph_def.node if pacers else ():
        node.input[:] = [edge for edge in node.input if producer(edge) not in pacers]
    nodes = nodes_by_name(graph_def)
    sends: dict[Any, list[Any]] = {}
    for node in graph_def.node:
        if node.op in _SENDS:
            for key in (_channel(node), _channel(node)[0]):
                sends.setdefault(key, []).append(node)
    moved: dict[str, str] = {}
    matched: set[str] = set()
    waited_for = {edge[1:] for node in graph_def.node for edge in node.input if edge[0] == "^"}
    lost = []
    for node in (node for node in graph_def.node if node.op in _RECEIVES):
        found = sends.get(_channel(node)) or sends.get(_channel(node)[0], [])
        if len(found) != 1 or len(data_inputs(found[0])) != 1:
            lost.append(f"{node.name}, which {len(found) or 'no'} part{'s' if len(found) > 1 else ''} sends to")
            continue
        send = found[0]
        matched.add(send.name)
        if (waits := [*edges.controls(send), *edges.controls(node)]) or node.name in waited_for:
            become(node, "Identity", [send.input[0], *waits], T=_type(node, "tensor_type") or _type(send, "T"))
        else:
            moved[node.name] = send.input[0]
    lost += [f"{n.name}, which no part receives" for n in graph_def.node if n.op in _SENDS and n.name not in matched]
    if lost:
        raise EdgemeterError(
            whole.name,
            f"unmatched: {'; '.join(lost[:3])}{' and more' if len(lost) > 3 else ''}",
            "Give every partition",
        )

    def followed(edge: str) -> str:
        if edge[0] == "^" and edge[1:] in matched:
            return f"^{producer(followed(nodes[edge[1:]].input[0]))}"
        passed = []
        while plain(edge) in moved:
            passed.append(plain(edge))
            edge = moved[plain(edge)]
            if len(passed) > len(moved):
                raise EdgemeterError(whole.name, f"{passed[0]} is sent in a circle", "Check the partitions")
        moved.update(dict.fromkeys(passed, edge))
        return edge

    result = new_meta(whole.name)
    for node in graph_def.node:
        if node.name not in moved and node.name not in matched and node.name not in pacers:
            set_inputs(node, map(followed, node.input))
            node.device = node.device if keep_devices else ""
            result.graph_def.node.append(node)
    for field in filter(graph_def.HasField, ("library", "versions")):
        getattr(result.graph_def, field).CopyFrom(getattr(graph_def, field))
    edges.drop_lost_colocations(result.graph_def)
    stated = whole.stated and Ends(whole.stated.inputs, {key: followed(e) for key, e in whole.stated.outputs.items()})
    return replace(whole, meta=result, stated=stated)


def _type(node: Any, key: str) -> int:
    return int(node.attr[key].type) if key in node.attr else 0


def _channel(node: Any) -> tuple[bytes, ...]:
    return tuple(node.attr[key].s if key in node.attr else b"" for key in ("tensor_name", *_DEVICES))


def _joined(parts: Sequence[Document]) -> Document:
    """All the nodes and functions in one graph, with the session's feeds and fetches as plain nodes."""
    first, meta = parts[0], new_meta(parts[0].name)
    graph_def, seen = meta.graph_def, dict[tuple[str, str], Any]()

    def gather(part: Document, kind: str, entries: Any, names: list[str], into: Any) -> None:
        for name, entry in zip(names, entries, strict=True):
            if (earlier := seen.setdefault((kind, name), entry)) is entry:
                into().append(entry)
            elif earlier != entry and any(differences(earlier, entry, True)):
                cause = f"its {kind} {name} is not the one of that name in an earlier part"
                raise EdgemeterError(part.name, cause, "Give the partitions of one graph")

    for part in parts:
        given, library = part.graph_def, part.graph_def.library
        gather(part, "node", given.node, [node.name for node in given.node], lambda: graph_def.node)
        gather(
            part,
            "function",
            library.function,
            [function.signature.name for function in library.function],
            lambda: graph_def.library.function,
        )
        gather(
            part,
            "gradient",
            library.gradient,
            [each.function_name for each in library.gradient],
            lambda: graph_def.library.gradient,
        )
        if given.HasField("versions"):
            versions = graph_def.versions
            versions.producer = max(versions.producer, given.versions.producer)
            versions.min_consumer = max(versions.min_consumer, given.versions.min_consumer)
            versions.bad_consumers[:] = sorted({*versions.bad_consumers, *given.versions.bad_consumers})
    fetched = _open_ends(graph_def)
    return Document(first.source, "GraphDef", meta, stated=Ends({}, fetched) if fetched else None)


def _open_ends(graph_def: Any) -> dict[str, str]:
    """Feeds become placeholders under their first names. Returns the fetched tensors."""
    taken, renamed, fetched, gone = {node.name for node in graph_def.node}, {}, {}, []
    for index, node in enumerate(graph_def.node):
        client = node.op in _SENDS + _RECEIVES and "client_terminated" in node.attr and node.attr["client_terminated"].b
        if node.op == "_Arg" or (client and node.op in _RECEIVES):
            found = re.fullmatch(r"_arg_(.+)_(\d+)_\d+|_recv_(.+)_(\d+)", node.name)
            name, port = filter(None, found.groups()) if found else (node.name, "0")
            wanted = name if port == "0" else f"{name}_{port}"
            renamed[node.name] = node.name if wanted == node.name else fresh_name(wanted, taken)
            edges.become_placeholder(node, _type(node, "T") or _type(node, "tensor_type"), None).name = renamed[
                node.name
            ]
        elif node.op == "_Retval" or client:
            found = re.fullmatch(r"_retval_(.+)_0_\d+|_send_(.+)_0", node.name)
            name = next(filter(None, found.groups())) if found else producer(node.input[0])
            if name in taken:
                fetched[plain(node.input[0])] = plain(node.input[0])
                gone.append(index)
            else:  # TensorFlow optimized the fetched node away
                fetched[name] = become(node, "Identity", node.input, T=_type(node, "T")).name = fresh_name(name, taken)
    for index in reversed(gone):
        del graph_def.node[index]
    for node in graph_def.node:
        if node.name.startswith("_"):  # which only TensorFlow's own passes may write
            renamed[node.name] = fresh_name(node.name.lstrip("_") or "node", taken)
            node.name = renamed[node.name]
    for node in graph_def.node if renamed else ():
        node.input[:] = [edges.renamed(edge, renamed) for edge in node.input]
    return {key: renamed.get(edge, edge) for key, edge in fetched.items()}


def reference_from_parts(parts: Sequence[Document], ends: Ends, samples: list[Sample]) -> Reference:
    """The partitions themselves, run together with each of their devices played by a CPU."""
    whole, places = _joined(parts), dict[str, str]()

    def place(device: str) -> str:
        key = re.sub(r"(?i)/(device:)?([a-z_]+:\d+)$", lambda found: f"/{found[2].upper()}", device)
        return places.setdefault(key, f"/job:localhost/replica:0/task:0/device:CPU:{len(places)}")

    for node in whole.graph_def.node:
        if node.op in _SENDS + _RECEIVES:
            for key in _DEVICES:
                node.attr[key].s = place(node.attr[key].s.decode(errors="replace")).encode()
            node.device = node.attr[_DEVICES[node.op in _RECEIVES]].s.decode()
            node.attr["send_device_incarnation"].i = 1
        else:
            node.device = node.device and place(node.device)
        node.attr.pop("_class", None)
    nodes = nodes_by_name(whole.graph_def)
    outputs = list((whole.stated or ends).outputs.values())
    sends = {_channel(node)[0]: node.name for node in nodes.values() if node.op in _SENDS}
    targets, needed, pending = [], set[str](), list(outputs)
    while pending:
        found = edges.upstream(nodes, pending, needed) - needed
        needed |= found
        pending = [sends[_channel(nodes[name])[0]] for name in found if nodes[name].op in _RECEIVES]
        targets += pending
    try:
        session = start_session(whole.name, whole.graph_def, max(len(places), 1))
    except RunError as error:
        return Reference(whole.name, outputs, obstacle=f"the partitions did not load ({error.cause})", loads=False)

    def run(sample: Sample) -> Sample:
        with running(whole.name):
            feeds = dict(zip(map(tensor_name, ends.inputs.values()), sample, strict=True))
            return as_arrays(session.run([list(map(tensor_name, outputs)), targets], feeds)[0])

    with session:
        return take_reference(whole.name, outputs, samples, run)
