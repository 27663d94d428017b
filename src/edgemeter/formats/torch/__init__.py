"""PyTorch modules and exported programs."""

from edgemeter.formats.format import Format

PYTORCH = Format(
    name="pytorch",
    title="PyTorch",
    read=None,
    has_signatures=True,
    marker=r".*models/.*\.json",
    read_path="edgemeter.formats.torch.reader:read_pt2",
    classes=("torch.Module", "torch.ExportedProgram", "edgemeter.TorchModel"),
    read_object="edgemeter.formats.torch.export:read_module",
    name_of="edgemeter.formats.torch.modules:name_of",
    convert="edgemeter.prepare.torch.converting:convert",
    converts_best_to="onnx",
    open_weights="edgemeter.prepare.weights.opening:open_torch",
)
