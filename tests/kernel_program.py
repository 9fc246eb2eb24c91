"""Paints seeded mutations of small JPEGs with the kernel that is in the working folder.

    python kernel_program.py SEED COUNT

tests/test_kernel.py runs it under AddressSanitizer, and `KERNEL_MUTATIONS` makes that run longer.
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path.cwd()))
import _kernel

rng = np.random.default_rng(int(sys.argv[1]))


def sample_files():
    rows, columns = np.mgrid[:83, :117]
    shades = np.stack([rows * 3, columns * 2, rows + columns], -1) + rng.integers(20, size=(83, 117, 3))
    picture = Image.fromarray(shades.astype(np.uint8))
    kinds = [{"subsampling": n} for n in range(3)]
    kinds += [{"progressive": True}, {"restart_marker_blocks": 3}, {"optimize": True}, {"keep_rgb": True}]
    kinds += [{"xmp": b'<x tiff:Orientation="6"/>'}]
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif.endian, exif[0x0112] = "<>"[orientation % 2], orientation
        kinds.append({"exif": exif})
    for image, options in [(picture.convert("L"), {}), (picture.resize((3, 2)), {}), *((picture, k) for k in kinds)]:
        image.save(file := io.BytesIO(), "JPEG", **options)
        yield file.getvalue()


def mutated(file):
    data = bytearray(file)
    for _ in range(rng.integers(4)):
        at = int(rng.integers(min(len(data), 700) if rng.random() < 0.5 else len(data)))
        match rng.integers(4):
            case 0:
                data[at] = rng.integers(256)
            case 1:
                data[at] ^= 1 << rng.integers(8)
            case 2:
                del data[at + 1 : at + rng.integers(1, 200)]
            case 3:
                data[at:at] = rng.bytes(rng.integers(1, 9))
    return bytes(data)


def random_window(height, width, size):
    tall, wide = rng.uniform(0.01, 1, 2) ** rng.integers(2) * (height, width)
    top, left = rng.random(2) * (height - tall, width - wide)
    return top, left, tall, wide, *rng.integers(1, np.add(size, 1)), rng.integers(2)


def check(picture, channels):
    """Whether `picture` is painted. If so, plain C gives the same bits, and no other window would find a fault."""
    _, height, width, orientation, _ = picture
    shape = (width, height) if orientation > 4 else (height, width)
    size, views, cubic = rng.integers(1, rng.choice([9, 150]), 2), rng.integers(1, 3), rng.integers(2)
    windows = np.array([[random_window(*shape, size) for _ in range(views)]])
    fast, plain = np.zeros((1, views, *size, channels), np.uint8), np.ones((1, views, *size, channels), np.uint8)
    if _kernel.paint([picture], windows, fast, cubic):
        return False
    assert not _kernel.paint([picture], windows, plain, cubic, True) and (fast == plain).all()
    assert not _kernel.paint([picture], np.float64([[[0, 0, *shape, *size, 0]]]), fast[:, :1], cubic)
    return True


files, painted = list(sample_files()), 0
for _ in range(count := int(sys.argv[2])):
    file, channels = files[rng.integers(len(files))], rng.choice([1, 3])
    data = mutated(file)
    if (header := _kernel.read_header(data)) and header[0] * header[1] < 1 << 20:
        painted += check((data, *header, True), channels)

    cut = file[: rng.integers(len(file) - 12)] + b"\xff\xd9" * int(rng.integers(2))
    assert not (header := _kernel.read_header(cut)) or not check((cut, *header, True), channels)

    height, width = rng.integers(1, 60, 2)
    assert check((rng.bytes(height * width * channels), height, width, rng.integers(1, 9), False), channels)
print(f"{painted} of {count} painted")
