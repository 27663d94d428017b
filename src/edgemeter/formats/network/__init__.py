"""Networks that are described layer by layer, with no file and no framework.

A Network only records layers, since a GraphBuilder's tensors and weights would cost a search more than the prediction.
To get a file, its layers are replayed on the GraphBuilder that makes the probes.
"""

from edgemeter.formats.format import Format

# It is in no file, so it is not among FORMATS.
NETWORK = Format(
    name="network",
    title="Network",
    read=None,
    is_description=True,
    classes=("edgemeter.Network",),
    read_object="edgemeter.formats.network.network:read_network",
    convert="edgemeter.prepare.converting:write_network",
)
