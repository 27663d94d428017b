"""ExecuTorch's `.pte` programs."""

from edgemeter.formats.format import Format

PTE = Format(
    name="pte",
    title="ExecuTorch",
    read="edgemeter.formats.executorch.reader:read_pte",
    magic=(4, b"ET12"),
    has_signatures=True,
    is_final=True,
)
