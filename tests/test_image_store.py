"""Pixel caches written by earlier releases stay readable."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jax_dataloader as jdl
from jax_dataloader.images.pictures import DiskPictures, Kept
from jax_dataloader.images.store import DiskStore

SAMPLES = Path(__file__).parent / "samples"


def test_format_1_opens():
    folder = SAMPLES / "pixels" / "v1"
    store = DiskStore(folder / "pixels.bin", folder / "records.bin", 3, (2, 2))
    out = np.zeros((3, 2, 2, 3), np.uint8)
    assert store.read(np.array([2, 1, 0]), np.array([2**63 + 5, 6, 7], np.uint64), out) == [1]
    assert out[0].ravel().tolist() == list(range(12, 24))
    assert out[2].ravel().tolist() == list(range(12))


def test_pictures_of_format_1_open():
    found = DiskPictures(SAMPLES / "pictures" / "v1").find([0, 1, 2], [7, 6, 2**63 + 5])
    assert list(found) == [Kept(bytes(range(6)), 1, 2, 10, 20), None, Kept(bytes(range(6, 18)), 2, 2, 2, 2)]


def test_unchecked_pixels_are_kept_only_for_sound_files(tmp_path):
    """Version 0.1.0 wrote records with the listing's plain stamp, also for files that it misread."""
    Image.effect_noise((64, 64), 40).save(file := io.BytesIO(), "JPEG")
    (folder := tmp_path / "photos").mkdir()
    (folder / "0.jpg").write_bytes(file.getvalue())
    Image.new("I;16", (8, 8), 65535).save(folder / "1.tif")
    (folder / "2.jpg").write_bytes(file.getvalue()[:-900].replace(b"\xff\xdb", b"\0\0\xff\xdb", 1) + b"\xff\xd9")
    photos = jdl.ImageFolder(folder)
    decoded = photos.map(jdl.decode_images(8, cache="disk", cache_dir=tmp_path / "cache"))
    for row, stamp in enumerate(photos.listing.stamps.tolist()):
        decoded.cache.write(row, stamp, np.full((8, 8, 3), 7, np.uint8))

    for _ in range(2):
        assert [np.unique(image).tolist() for image in decoded[:2]["image"]] == [[7], [255]]
    with pytest.raises(jdl.RecordError, match=r"2\.jpg"):
        decoded[2]
