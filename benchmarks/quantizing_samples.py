"""Samples for pretrained models: photographs of things that ImageNet has a class for, and English sentences.

The photographs are Tux Paint's stamps, from Debian's `tuxpaint-stamps-default`. One is used if its file is named
after a class. The given samples and the fresh ones show different stamps.
"""

import pydoc_data.topics
import random
import re

import numpy as np
from PIL import Image

from edgemeter.formats.input_shapes import with_dims
from edgemeter.formats.torch.named import build

SIDE = 224
DRAWN = ("cartoon", "symbols", "mirror", "roadsigns", "seasonal")  # in the paths of drawings, and of misleading names


def stamps(folder):
    from timm.data import ImageNetInfo

    lemmas = ImageNetInfo().label_descriptions(detailed=True)
    classes = {name.strip().lower() for names in lemmas for name in names.split(":")[0].split(",")}
    found = []
    for path in sorted(folder.rglob("*.png")):
        words = re.findall("[a-z]+", path.stem.lower())
        names = {" ".join(words), " ".join(words[::-1]), "".join(words), *words}
        if names & classes and not any(each in str(path.relative_to(folder)) for each in DRAWN):
            found.append(path)
    if not found:
        raise SystemExit(f"{folder} has no stamps. Install tuxpaint-stamps-default, or give --stamps")
    return found


def picture(path, draw):
    """The stamp at some size, angle and place, on a plain ground."""
    stamp = Image.open(path).convert("RGBA").rotate(draw.uniform(-12, 12), Image.Resampling.BICUBIC, expand=True)
    if draw.random() < 0.5:
        stamp = stamp.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    zoom = draw.uniform(0.75, 1) * SIDE / max(stamp.size)
    stamp = stamp.resize([max(round(zoom * side), 1) for side in stamp.size], Image.Resampling.BICUBIC)
    ground = Image.new("RGB", (SIDE, SIDE), tuple(draw.randint(140, 255) for _ in range(3)))
    ground.paste(stamp, [draw.randint(0, SIDE - side) for side in stamp.size], stamp)
    return np.asarray(ground, np.float32) / 255


def samples_for(name, dims, folder, counts):
    """As many given samples and fresh ones as `counts` says, each with a value for every input."""
    built = build(name, with_dims(None, dims) or {}, "none")
    draw = random.Random(0)
    if built.tokenize:
        text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
        lines = draw.sample(sorted(set(re.findall(r"[A-Z][a-z, ]{30,200}\.", text))), sum(counts))
        rows = [{key: x for key, x in built.tokenize(line).items() if key in built.example_inputs} for line in lines]
        return rows[: counts[0]], rows[counts[0] :]
    mean, deviation = (np.array(each.split(","), np.float32) for each in built.pixels.split("/"))
    paths = stamps(folder)
    draw.shuffle(paths)
    return [
        [
            {"x": ((picture(path, draw) - mean) / deviation).transpose(2, 0, 1)[None]}
            for path in draw.choices(own, k=count)
        ]
        for own, count in zip((paths[::2], paths[1::2]), counts, strict=True)
    ]
