"""nn-Meter's IR, alone or as JSON Lines."""

from edgemeter.formats.format import Format

IR = Format(name="nn-meter-ir", title="IR", read="edgemeter.formats.nn_meter.reader:read_ir_file", is_description=True)
