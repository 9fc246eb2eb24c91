"""Races of jax_dataloader against its peers. See README.md in this folder."""

from benchmarks.measure import data_folder, fashion_mnist, median_seconds, peak_memory, private_memory
from benchmarks.race import OURS, Bound, Figure, Race, Ratio

__all__ = [
    "OURS",
    "Bound",
    "Figure",
    "Race",
    "Ratio",
    "data_folder",
    "fashion_mnist",
    "median_seconds",
    "peak_memory",
    "private_memory",
]
