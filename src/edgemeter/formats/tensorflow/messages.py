"""Two messages from outside TensorFlow that wrap a GraphDef: AutoDist's GraphItem, and the QuantizedGraph."""

from functools import cache
from typing import Any

from edgemeter.formats.extras import need

RAW, SIMPLE, TABLE = range(3)

_PACKAGE = "edgemeter.wrappers"  # only field numbers reach a file, and the real packages may be loaded too
_ANY = ".google.protobuf.Any"
# Each field is its number, its type and its name. A star repeats it.
_MESSAGES = {
    "QuantizedGraph": "1 .tensorflow.GraphDef graph, 2 *QuantizedItem items",
    "QuantizedItem": "1 string name, 2 .tensorflow.DataType dtype, 3 *int32 shape, 4 ValueType vtype, 5 float base, "
    "6 float step, 7 *uint32 index, 8 *sint32 int_table, 9 *float float_table, 10 *sint32 int_raw, 11 *float float_raw",
    "GraphItem": f"1 {_ANY} graph_def, 2 *Pair grad_target_pairs, 3 Info info",
    "Pair": "1 string key, 2 string value",  # a map, as it is on the wire
    "Info": f"1 *{_ANY} variables, 2 *string table_initializers, 3 *{_ANY} savers",
}
# The collections of a MetaGraph in which a GraphItem's parts are held.
VARIABLES, TABLE_INITIALIZERS, SAVERS = "variables", "table_initializer", "savers"


@cache
def message_type(name: str) -> Any:
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"{_PACKAGE}.{name}"))


@cache
def _pool() -> Any:
    from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool

    imported = [any_pb2, *(need(f"tensorflow.core.framework.{each}_pb2", "a graph") for each in ("graph", "types"))]
    file = descriptor_pb2.FileDescriptorProto(name="edgemeter/wrappers.proto", package=_PACKAGE, syntax="proto3")
    file.dependency.extend(module.DESCRIPTOR.name for module in imported)
    kinds = file.enum_type.add(name="ValueType")
    for number, name in enumerate(("RAW", "SIMPLE", "TABLE")):
        kinds.value.add(name=name, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for digits, written, key in map(str.split, fields.split(",")):
            kind = written.lstrip("*")
            field = message.field.add(name=key, number=int(digits))
            field.label = field.LABEL_REPEATED if kind != written else field.LABEL_OPTIONAL
            if kind.islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type = field.TYPE_ENUM if kind.endswith("Type") else field.TYPE_MESSAGE
                field.type_name = kind if kind.startswith(".") else f".{_PACKAGE}.{kind}"
    pool = descriptor_pool.Default()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


def unwrap_graph_item(item: Any, meta: Any) -> dict[str, str]:
    """Fills `meta`, and returns each gradient's target."""
    meta.graph_def.MergeFromString(item.graph_def.value)
    for key, packed in ((VARIABLES, item.info.variables), (SAVERS, item.info.savers)):
        if packed:
            meta.collection_def[key].bytes_list.value.extend(each.value for each in packed)
    if item.info.table_initializers:
        meta.collection_def[TABLE_INITIALIZERS].node_list.value.extend(item.info.table_initializers)
    return {pair.key: pair.value for pair in item.grad_target_pairs}


def wrap_graph_item(meta: Any, gradients: dict[str, str]) -> Any:
    item = message_type("GraphItem")(grad_target_pairs=[{"key": key, "value": gradients[key]} for key in gradients])
    item.graph_def.Pack(meta.graph_def, deterministic=True)
    held = dict(meta.collection_def)
    for key, packed, kind in ((VARIABLES, item.info.variables, "VariableDef"), (SAVERS, item.info.savers, "SaverDef")):
        for value in held[key].bytes_list.value if key in held else ():
            packed.add(type_url=f"type.googleapis.com/tensorflow.{kind}", value=value)
    item.info.table_initializers.extend(held[TABLE_INITIALIZERS].node_list.value if TABLE_INITIALIZERS in held else ())
    return item
