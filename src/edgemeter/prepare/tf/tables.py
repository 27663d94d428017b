"""Lookup tables that fill themselves from constants."""

from collections.abc import Callable
from typing import Any

from edgemeter.prepare.checking import Array
from edgemeter.prepare.tf.edges import (
    INITIALIZER,
    become,
    become_constant,
    consumers_of,
    fresh_name,
    set_inputs,
    tensorflow,
)


def embed_tables(graph_def: Any, contents: Callable[[str], tuple[Array, Array]]) -> list[int]:
    """Each user of a table waits for its import, so that no caller has to run one. Returns the tables' sizes."""
    tf, consumers, taken = tensorflow(), consumers_of(graph_def), {node.name for node in graph_def.node}

    def add(table: Any, suffix: str, op: str = "", *inputs: str, **types: int) -> Any:
        return become(graph_def.node.add(name=fresh_name(f"{table.name}/{suffix}", taken)), op, inputs, **types)

    fills, sizes = [], []
    for table in [node for node in graph_def.node if "HashTable" in node.op and "key_dtype" in node.attr]:
        types = {"Tin": table.attr["key_dtype"].type, "Tout": table.attr["value_dtype"].type}
        version = "V2" if table.op.endswith("V2") else ""
        keys, values = contents(table.name)
        sizes.append(len(keys))
        if table.attr["shared_name"].s:  # it may hold a path from training
            table.attr["shared_name"].s = table.name.encode()
        if not len(keys):  # a static table can't be filled with nothing
            table.op = table.op if table.op.startswith("Mutable") else f"Mutable{table.op}"
            continue
        order = (
            keys.argsort() if keys.ndim == 1 and "Dense" not in table.op else slice(None)
        )  # the same bytes each time
        fed = [become_constant(add(table, "keys"), keys[order], types["Tin"]).name]
        fed.append(become_constant(add(table, "values"), values[order], types["Tout"]).name)
        if table.op.startswith("Mutable"):  # only an empty one is filled, so that later calls cost nothing
            size = add(table, "size", f"LookupTableSize{version}", table.name).name
            empty = add(
                table,
                "empty",
                "Equal",
                size,
                become_constant(add(table, "zero"), 0, tf.int64).name,
                T=tf.int64.as_datatype_enum,
            )
            gate = add(table, "gate", "Switch", fed[0], empty.name, T=types["Tin"]).name
            fill = add(table, "import", f"LookupTableInsert{version}", table.name, f"{gate}:1", fed[1], **types)
            after = add(table, "imported", "Identity", f"{gate}:1", f"^{fill.name}", T=types["Tin"])
            fill = add(table, "ready", "Merge", gate, after.name, T=types["Tin"])
            fill.attr["N"].i = 2
        else:
            fill = add(table, "import", f"LookupTableImport{version}", table.name, *fed, **types)
        fills.append(f"^{fill.name}")
        for user in consumers.get(table.name, ()):
            set_inputs(user, [*user.input, fills[-1]])
    if sizes and INITIALIZER not in taken:
        become(graph_def.node.add(name=INITIALIZER), "NoOp", fills)
    return sizes
