"""The settings of a model that Keras 2 saved, as Keras 3 reads them."""

from typing import Any

_SEPARABLE = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Settings that changed nothing in these layers, and that Keras 3 refuses.
_UNUSED = {
    **{f"{kind}Conv{rank}D": _SEPARABLE for kind in ("Separable", "Depthwise") for rank in (1, 2)},
    **{f"Conv{rank}DTranspose": ("groups",) for rank in (1, 2, 3)},
    **{f"SpatialDropout{rank}D": ("noise_shape", "trainable") for rank in (1, 2, 3)},
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
    "Softmax": ("robust_masking",),
}
_MODELS = ("Sequential", "Functional", "Model")


def upgrade(layer: dict[str, Any]) -> None:
    """Edit a layer's or a model's entry in place. Raises ValueError for what Keras 3 has no counterpart of."""
    kind, config = layer["class_name"], layer["config"]
    if kind in ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"):
        raise ValueError(f"{config['name']} is a bare TensorFlow op, which only Keras 2 loads")
    if config.get("time_major"):
        raise ValueError(f"{config['name']} has time_major=True, which only Keras 2 loads")
    for key in (*_UNUSED.get(kind, ()), "time_major"):
        config.pop(key, None)
    for holder in (layer, config):
        holder.update({"name": _name(holder["name"])} if "name" in holder else {})
    if ".engine" in str(layer.get("module")):
        layer["module"] = "keras.src.models.functional" if kind == "Functional" else "keras"
    if kind in _MODELS and "output_layers" in config:
        _upgrade_edges(config)
    for inner in (*config.get("layers", ()), *(config.get(key) for key in ("layer", "backward_layer", "cell"))):
        if isinstance(inner, dict):
            upgrade(inner)


def _name(name: str) -> str:
    return name.replace("/", "_")


def _is_edge(value: Any) -> bool:
    """A layer's name, which of its calls, and which result of that call."""
    return isinstance(value, list) and len(value) in (3, 4) and list(map(type, value[:3])) == [str, int, int]


def _edges(value: Any) -> list[list[Any]]:
    if _is_edge(value):
        return [value, *_edges(value[3:])]
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [edge for member in members for edge in _edges(member)]


def _upgrade_edges(config: dict[str, Any]) -> None:
    """Keras 2 counts the building of a nested model as its first call."""
    layers = [each for each in config["layers"] if all(isinstance(call, list) for call in each["inbound_nodes"])]
    inner, outputs = _edges([layer["inbound_nodes"] for layer in layers]), _edges(config["output_layers"])
    for nested in (layer for layer in layers if layer["class_name"] in _MODELS and layer["inbound_nodes"]):
        uses = [edge for edge in inner + outputs if edge[0] == nested["name"]]
        if all(edge[1] for edge in uses):
            for edge in uses:  # among the outputs, Keras 3 allows for that itself, except in a Sequential
                edge[1] -= nested["class_name"] == "Sequential" or any(edge is each for each in inner)
    for edge in (*inner, *outputs, *_edges(config["input_layers"])):
        edge[0] = _name(edge[0])
    for layer in layers:
        layer["inbound_nodes"] = [
            _call(edges) if len(_edges(edges)) > len(edges) else edges for edges in layer["inbound_nodes"]
        ]


def _call(edges: list[Any]) -> dict[str, Any]:
    """A call with tensors among its keyword arguments, which Keras 3 reads only in its own spelling."""

    def spelled(value: Any) -> Any:
        tensor = {"shape": [], "dtype": "float32", "keras_history": value[:3]} if _is_edge(value) else None
        return {"class_name": "__keras_tensor__", "config": tensor} if tensor else value

    tensors = list(map(spelled, edges))
    named = {key: spelled(value) for key, value in edges[0][3].items()}
    return {"args": tensors if len(tensors) == 1 else [tensors], "kwargs": named}
