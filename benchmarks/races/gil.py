"""How much of the reading holds the GIL, which caps the number of cores that threads can use."""

import functools
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import Bound, Figure, Race, data_folder
from benchmarks.races import _photos, _shards, audio, text, tokens

SHARE, CORES = Figure("holds the GIL", "%"), Figure("cores that it allows", "cores", better="higher")


def samples(epoch: Callable[[], Any], *options: str) -> int:
    """How many samples py-spy takes of this process in 2 s, while one `epoch` after another runs."""
    command = ["record", f"--pid={os.getpid()}", "--duration=2", "--rate=500", "--format=raw", "--nonblocking"]
    spy = subprocess.Popen([Path(sys.executable).with_name("py-spy"), *command, "--output=samples", *options])
    while spy.poll() is None:
        deque(epoch(), maxlen=0)
    assert spy.returncode == 0, "py-spy needs the right to trace this process"
    return sum(int(line.rpartition(" ")[2]) for line in Path("samples").read_text().splitlines())


def gil_share(open_source: Callable[[], Any], batch_size: int, reopened: bool) -> dict[str, float]:
    import jax_dataloader as jdl

    def new_loader() -> Any:
        return jdl.DataLoader(open_source(), batch_size=batch_size, shuffle=True, num_workers=1, worker_type="thread")

    epoch = new_loader if reopened else functools.cache(new_loader)
    deque(epoch(), maxlen=0)
    share = max(1, samples(epoch, "--gil")) / samples(epoch)
    return {SHARE.name: 100 * share, CORES.name: 1 / share}


def photo_folder() -> Any:
    import jax_dataloader as jdl

    return jdl.ImageFolder(_photos.folder_of(_photos.SMALL)).map(jdl.decode_images(_photos.SIDE, resize="random"))


def photo_tars() -> Any:
    import jax_dataloader as jdl

    tars = jdl.TarDataset(_shards.root() / _shards.TARS).select("jpg", "cls")
    return tars.map(jdl.decode_images(_photos.SIDE, field="jpg", resize="random"))


def parquet_rows() -> Any:
    import jax_dataloader as jdl

    return jdl.ParquetDataset(_shards.root() / "table")


def speech() -> Any:
    import jax_dataloader as jdl

    return jdl.AudioFolder(audio.folder()).map(jdl.decode_audio(audio.RATE)).map(jdl.pad(audio.WIDTHS[-1]))


def token_files() -> Any:
    import jax_dataloader as jdl

    return jdl.TokenDataset(data_folder("tokens") / "raw.bin", text.LENGTH, dtype="uint16", eod_token_id=text.END)


def prepare() -> None:
    _shards.write_photos()
    _shards.write_table()
    audio.write_clips()
    tokens.write_raw()


REOPENED = "photos in tar files, opened each epoch"

# Each source, with its batch size and the most that it may hold the GIL.
SOURCES = {
    "photos in a folder": (photo_folder, 256, 3),
    "photos in tar files": (photo_tars, 256, 3),
    REOPENED: (photo_tars, 256, 3),
    "Parquet rows": (parquet_rows, 256, 10),
    "FLAC files": (speech, 16, 10),
    "token files": (token_files, text.BATCH, 10),
}

gil = Race(
    "gil",
    title="The share of reading that holds the GIL",
    method="""A loader with one thread worker runs shuffled epochs of local files, while py-spy samples it for 2 s with
    `--gil` and for 2 s without. The share is the first count over the second. Only one thread can hold the GIL, so
    its inverse is the most cores that threads could use. The photos are those of the ImageNet training crop, in batches
    of 256. The Parquet rows, FLAC files and token files are those of their own races, in batches of 256, 16 and 32.
    These tar files are few enough for their headers to stay parsed. Opened anew for each epoch, they cost what a large
    dataset does.""",
    figures=[SHARE, CORES],
    targets=[Bound(most, of=name) for name, (_, _, most) in SOURCES.items()],
    prepare=prepare,
)
for name, (open_source, batch_size, _) in SOURCES.items():
    gil.ours(name)(functools.partial(gil_share, open_source, batch_size, name == REOPENED))
