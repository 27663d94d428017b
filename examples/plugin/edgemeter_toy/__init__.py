"""The three records that the entry points name. The modules that they point to are imported only when used."""

from edgemeter.extend import Format, Runtime, Scheme

FORMAT = Format(
    name="toy",
    title="Toy",
    magic=(0, b"TOY1\n"),
    read="edgemeter_toy.files:read",
    write="edgemeter_toy.files:write",
    ops_like="tflite",
)
RUNTIME = Runtime(name="numpy", formats=("toy",), worker="edgemeter_toy.worker", package="numpy", module="numpy")
SCHEME = Scheme(
    name="nice", form="nice://LEVEL", pattern=r"nice://(?P<level>1?[0-9])", transport="edgemeter_toy.transport:Nice"
)
