"""Pixel caches written by earlier releases stay readable."""

from pathlib import Path

import numpy as np

from jax_dataloader.formats.images.store import DiskStore


def test_format_1_opens():
    folder = Path(__file__).parent / "samples" / "pixels" / "v1"
    store = DiskStore(folder / "pixels.bin", folder / "records.bin", 3, (2, 2))
    out = np.zeros((3, 2, 2, 3), np.uint8)
    assert store.read(np.array([2, 1, 0]), np.array([2**63 + 5, 6, 7], np.uint64), out) == [1]
    assert out[0].ravel().tolist() == list(range(12, 24))
    assert out[2].ravel().tolist() == list(range(12))
