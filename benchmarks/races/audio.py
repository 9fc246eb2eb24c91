"""Speech: FLAC files to padded batches of like length."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import Figure, Race, Ratio, data_folder, median_seconds

RATE, CLIPS, COPIES, WORKERS = 16_000, 128, 5, 2
WIDTHS, BUDGET = [seconds * RATE for seconds in range(4, 17, 2)], 200 * RATE


def folder() -> Path:
    return data_folder("audio") / "flac"


def lengths() -> list[int]:
    return [int(length) for length in np.random.default_rng(0).integers(2 * RATE, 16 * RATE, CLIPS)]


def write_clips() -> None:
    """Filtered noise that swells and fades, which FLAC shrinks to a little over half, as it does speech."""
    import soundfile

    if folder().exists():
        return
    shutil.rmtree(partial := folder().with_suffix(".partial"), ignore_errors=True)
    partial.mkdir()
    rng = np.random.default_rng(1)
    for number, length in enumerate(lengths()):
        noise = np.convolve(rng.normal(0, 0.02, length), 0.85 ** np.arange(24), "same")
        path = partial / f"{number:03}-0.flac"
        soundfile.write(path, noise * (0.02 + np.sin(np.arange(length) / 1500) ** 4), RATE, "PCM_16")
        for copy in range(1, COPIES):
            os.link(path, path.with_stem(f"{number:03}-{copy}"))
    partial.rename(folder())


speech = Race(
    "speech",
    title="FLAC files in buckets",
    job="Speech from FLAC files, in buckets",
    method="""640 FLAC files of 2 to 16 seconds, 16-bit mono at 16 kHz, made of filtered noise. They are shuffled into
    seven buckets with 200 seconds a batch, and padded as float32, with 2 workers. torch reads each file with
    `soundfile.read` in persistent workers, with a batch sampler that is given the lengths and a `collate_fn` that
    pads. The limit decodes the files in two threads and makes no batches. The median of three epochs, after a
    first.""",
    figures=[Figure("sound", "seconds/s", better="higher")],
    targets=[Ratio(1.2, over="torch")],
    prepare=write_clips,
    rounds=3,
)


def seconds_per_second(epoch: Callable[[], Iterable[Any]]) -> float:
    """`epoch` gives the number of real samples in each batch."""
    samples = COPIES * sum(lengths())

    def run() -> None:
        assert sum(map(int, epoch())) == samples

    return samples / RATE / median_seconds(run, repeat=3)


@speech.ours()
def ours() -> float:
    import jax_dataloader as jdl

    clips = jdl.AudioFolder(folder()).map(jdl.decode_audio(RATE))
    with jdl.DataLoader(clips, shuffle=True, buckets=jdl.Buckets(WIDTHS, budget=BUDGET), num_workers=WORKERS) as loader:
        return seconds_per_second(lambda: (batch["audio_length"][mask].sum() for batch, mask in loader))


@speech.peer("torch")
def torch_with_soundfile() -> float:
    import soundfile
    import torch

    paths, buckets = sorted(folder().iterdir()), np.searchsorted(WIDTHS, np.repeat(lengths(), COPIES))

    class Clips:
        def __len__(self) -> int:
            return len(paths)

        def __getitem__(self, row: int) -> Any:
            return torch.from_numpy(soundfile.read(paths[row], dtype="float32")[0])

    class ByBucket:
        def __iter__(self) -> Iterator[list[int]]:
            rng, batches = np.random.default_rng(), []
            for bucket, width in enumerate(WIDTHS):
                rows, size = rng.permutation(np.flatnonzero(buckets == bucket)).tolist(), BUDGET // width
                batches += [rows[start : start + size] for start in range(0, len(rows), size)]
            return (batches[number] for number in rng.permutation(len(batches)))

    def padded(clips: list[Any]) -> Any:
        sizes = [len(clip) for clip in clips]
        batch = torch.zeros(len(clips), WIDTHS[np.searchsorted(WIDTHS, max(sizes))])
        for row, clip in zip(batch, clips, strict=True):
            row[: len(clip)] = clip
        return batch, torch.tensor(sizes)

    loader = torch.utils.data.DataLoader(
        Clips(), batch_sampler=ByBucket(), collate_fn=padded, num_workers=WORKERS, persistent_workers=True
    )
    return seconds_per_second(lambda: (sizes.sum() for _, sizes in loader))


@speech.limit("soundfile alone")
def decoding_alone() -> float:
    from concurrent.futures import ThreadPoolExecutor

    import soundfile

    paths = sorted(folder().iterdir())
    with ThreadPoolExecutor(WORKERS) as pool:
        return seconds_per_second(lambda: pool.map(lambda path: len(soundfile.read(path, dtype="int16")[0]), paths))
