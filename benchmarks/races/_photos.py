"""The image folders of the image races, and how a loader is scored on them."""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data_folder

SIDE, BATCH, WORKERS, PHOTOS = 224, 64, 2, 64
SMALL, LARGE = (500, 375), (1600, 1200)
COPIES = {SMALL: 20, LARGE: 4}
AREA, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)  # of the ImageNet training crop
MEAN, STD, CLASSES = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 1000

Size = tuple[int, int]  # width, height
Epoch = Callable[[], Iterable[tuple[Any, Any]]]  # batches of images and labels


def folder_of(size: Size) -> Path:
    return data_folder("photos") / f"{size[0]}x{size[1]}"


def cut_photos(size: Size) -> None:
    """A class folder for each cut, holding links to it, so that a label tells which picture an image should be."""
    from PIL import Image

    folder = folder_of(size)
    if folder.with_suffix(".npy").exists():
        return
    sources = sorted(Path(os.environ.get("PHOTOS", "/usr/share/backgrounds/mate/nature")).glob("*.jpg"))
    if not sources:
        raise FileNotFoundError("No photos: install Debian's mate-backgrounds, or set PHOTOS to a folder of JPEGs.")
    shutil.rmtree(folder, ignore_errors=True)
    photos, rng, references = [Image.open(path).convert("RGB") for path in sources], np.random.default_rng(0), []
    for number in range(PHOTOS):
        photo = photos[number % len(photos)]
        most = min(photo.width / size[0], photo.height / size[1])
        width, height = (int(side * scale) for scale in [rng.uniform(min(1, most), most)] for side in size)
        left, top = int(rng.integers(photo.width - width + 1)), int(rng.integers(photo.height - height + 1))
        path = folder / f"{number:02}" / "0.jpg"
        path.parent.mkdir(parents=True)
        photo.resize(size, Image.Resampling.LANCZOS, (left, top, left + width, top + height)).save(path, quality=92)
        for copy in range(1, COPIES[size]):
            os.link(path, path.with_stem(str(copy)))
        references.append(with_pillow(str(path)))
    np.save(folder.with_suffix(".npy"), references)


def files_of(size: Size) -> list[tuple[str, int]]:
    return [(str(path), int(path.parent.name)) for path in sorted(folder_of(size).glob("*/*.jpg"))]


def with_pillow(path: str, side: int = SIDE) -> Any:
    from PIL import Image

    with Image.open(path) as image:
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return np.array(rgb.resize((side, side), Image.Resampling.BILINEAR))


def worst_psnr(size: Size, epoch: Epoch) -> float:
    """The lowest PSNR of any photo against Pillow's result, counted as 100 dB if they are identical."""
    references, errors = np.load(folder_of(size).with_suffix(".npy")), {}
    for images, labels in epoch():
        for image, label in zip(np.asarray(images), np.asarray(labels).tolist(), strict=True):
            assert image.dtype == np.uint8
            if label not in errors:
                errors[label] = np.mean((image.astype(np.float32) - references[label]) ** 2)
        if len(errors) == PHOTOS:
            return float(10 * np.log10(255**2 / max(*errors.values(), 255**2 / 1e10)))
    raise AssertionError("Some photos never came.")


def images_per_second(size: Size, epoch: Epoch, seconds: float = 1.5) -> float:
    """The rate of the fastest epoch within `seconds`. Call it on a loader that has already started its workers."""
    times: list[float] = []
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        count = sum(len(np.asarray(images)) for images, _ in epoch())
        times.append(time.perf_counter() - start)
        assert count == PHOTOS * COPIES[size]
    return count / min(times)


def link_a_million() -> Path:
    """1,000 classes of 1,000 files, named as ImageNet's are."""
    from PIL import Image

    folder = data_folder("photos") / "million"
    if not folder.exists():
        shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
        for name in (f"n{number:08}" for number in range(1000)):
            (partial / name).mkdir(parents=True)
            stem = f"{partial}/{name}/{name}"
            Image.new("RGB", (8, 8)).save(f"{stem}_00000.JPEG")
            for number in range(1, 1000):
                os.link(f"{stem}_00000.JPEG", f"{stem}_{number:05}.JPEG")
        partial.rename(folder)
    return folder
