"""An image file as a model's input."""

from pathlib import Path

import numpy as np

from edgemeter.prepare.checking import Array
from edgemeter.records.errors import EdgemeterError, UsageError, brief

ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")

_DEFAULT = (-1.0, 1.0)
_IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255  # mean and deviation
_FORMS = "Use LOW,HIGH such as 0,1; MEAN/DEVIATION such as 0.48,0.46,0.41/0.27,0.26,0.28; or imagenet"
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_image(
    file: Path,
    name: str,
    dims: tuple[int | None, ...] | None,
    dtype: str,
    pixels: str | tuple[float, float] | None,
    notes: list[str],
) -> Array:
    """Resized to the input, in its layout. `pixels` is black and white, a mean and a deviation, or `imagenet`."""
    from PIL import Image, ImageOps

    sizes = (dims or ())[-3:]
    last = len(sizes) == 3 and sizes[2] in _MODES
    if dims is None or len(dims) not in (3, 4) or not (last or sizes[0] in _MODES):
        raise EdgemeterError(file, f"input {name} does not have the shape of an image", "Give .npy files")
    height, width, channels = sizes if last else (*sizes[1:], sizes[0])
    try:
        with Image.open(file, formats=("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM")) as opened:
            image = ImageOps.exif_transpose(opened).convert(_MODES[channels or 3])
            image = image.resize((width or image.width, height or image.height), Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise EdgemeterError(file, f"not a whole image ({brief(error, 80)})", "Remove it from the data") from error
    array: Array = np.atleast_3d(np.asarray(image, np.float32))
    if pixels is None and "int" not in dtype:
        notes += {"pixels were scaled to -1..1; --pixels sets what the model was trained on"} - set(notes)
    if pixels == "imagenet":
        array = (array - _IMAGENET[0, :channels]) / _IMAGENET[1, :channels] if channels != 4 else array / 255
    elif isinstance(pixels, str) and "/" in pixels:
        mean, deviation = _statistics(pixels, array.shape[2])
        array = (array - mean) / deviation
    else:
        low, high = _range(pixels or ((-128, 127) if dtype == "int8" else (0, 255) if "int" in dtype else _DEFAULT))
        array = low + array * ((high - low) / 255)
    array = (array if last else array.transpose(2, 0, 1)).astype(dtype)
    return np.stack([array] * (dims[0] or 1)) if len(dims) == 4 else array


def _statistics(pixels: str, channels: int) -> tuple[Array, Array]:
    """On the scale of 0 to 255. Figures of at most 1 are taken to be on that of 0 to 1."""
    try:
        mean, deviation = (np.array(part.split(","), float) for part in pixels.split("/"))
        if (
            {len(mean), len(deviation)} <= {1, channels}
            and np.isfinite([*mean, *deviation]).all()
            and min(deviation) > 0
        ):
            scale = 255 if max(*mean, *deviation) <= 1 else 1
            return mean * scale, deviation * scale
    except ValueError:
        pass
    raise UsageError("--pixels", f"{pixels!r} is not a mean and a deviation for {channels} channels", _FORMS)


def _range(pixels: str | tuple[float, float]) -> tuple[float, float]:
    try:
        low, high = map(float, pixels.replace("..", ",").split(",") if isinstance(pixels, str) else pixels)
        if np.isfinite([low, high]).all() and low < high:
            return low, high
    except ValueError:
        pass
    raise UsageError("--pixels", f"{pixels!r} is not a range", _FORMS)
