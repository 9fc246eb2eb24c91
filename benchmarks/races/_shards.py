"""The shards of the shard races, and the slow server that they are read from."""

import contextlib
import io
import itertools
import math
import multiprocessing
import os
import random
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import data_folder
from benchmarks.measure import fashion_mnist
from benchmarks.races._photos import SIDE, SMALL, cut_photos, files_of
from tools.shard_server import ShardServer

SHARDS, PHOTOS, TABLE_ROWS, EXAMPLES, LINKS = 8, 2048, 400_000, 100_000, 43_000
TARS = f"photos/{{0..{SHARDS - 1}}}.tar"


def root() -> Path:
    return data_folder("shards")


def made(name: str, write: Callable[[Path], object]) -> None:
    """Fill the folder `name` once, and note beside it how many seconds that took."""
    if not (note := root() / f"{name}.seconds").exists():
        shutil.rmtree(folder := root() / name, ignore_errors=True)
        folder.mkdir()
        began = time.perf_counter()
        write(folder)
        note.write_text(str(time.perf_counter() - began))


def seconds_to_make(name: str) -> float:
    return float((root() / f"{name}.seconds").read_text())


def _serve(pipe: Connection) -> None:
    with ShardServer(root(), delay=0.03, rate=50e6) as server:
        pipe.send(server.url)
        while pipe.recv():
            pipe.send((server.bytes_sent, len(server.requests)))


@contextlib.contextmanager
def slow_server() -> Iterator[tuple[str, Callable[[], tuple[int, int]]]]:
    """Its URL, and a function that gives the bytes and requests so far. To an S3 client each folder is a bucket."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,), daemon=True)
    process.start()

    def served() -> tuple[int, int]:
        ours.send(True)
        sent, requests = ours.recv()
        return sent, requests

    keep_to_loopback(url := ours.recv())
    try:
        yield url, served
    finally:
        process.kill()


def keep_to_loopback(url: str = "http://127.0.0.1:9") -> None:
    """Dummy keys and our endpoint for every library, and no calls home."""
    os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_ENDPOINT_URL=url, S3_ENDPOINT_URL=url, AWS_ALLOW_HTTP="true", no_proxy="127.0.0.1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", LITDATA_DISABLE_VERSION_CHECK="1")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")


def import_mosaic() -> Any:
    """Mosaic's `streaming`, without its ready-made datasets, which need torchvision and an old transformers."""
    unused = (
        "streaming.text streaming.vision transformers.feature_extraction_utils transformers.tokenization_utils_base"
    )
    sys.modules.update(dict.fromkeys(unused.split(), mock.MagicMock()))
    import streaming

    return streaming


def photo_files() -> list[tuple[str, int]]:
    return list(itertools.islice(itertools.cycle(files_of(SMALL)), PHOTOS))


def samples_of(tar: str) -> Iterator[dict[str, Any]]:
    import webdataset

    for sample in webdataset.tariterators.tarfile_samples([{"url": tar}]):
        yield {"jpg": sample["jpg"], "cls": int(sample["cls"])}


def write_photos() -> None:
    import jax_dataloader as jdl

    def write(folder: Path) -> None:
        import webdataset

        with webdataset.ShardWriter(f"{folder}/%d.tar", maxcount=PHOTOS // SHARDS, verbose=0) as writer:
            for number, (path, label) in enumerate(photo_files()):
                writer.write({"__key__": f"{number:06}", "jpg": Path(path).read_bytes(), "cls": label})

    cut_photos(SMALL)
    made("photos", write)
    made("index", lambda folder: jdl.TarDataset(root() / TARS).save_index(folder / "photos"))


def convert_photos() -> None:
    """The tar files in the formats of LitData and Mosaic, in shards of the same size."""
    keep_to_loopback()
    write_photos()
    import litdata

    streaming, tars = import_mosaic(), [f"{root()}/photos/{number}.tar" for number in range(SHARDS)]
    size = max(map(os.path.getsize, tars))

    def mosaic(folder: Path) -> None:
        with streaming.MDSWriter(out=str(folder), columns={"jpg": "bytes", "cls": "int"}, size_limit=size) as writer:
            for sample in itertools.chain.from_iterable(map(samples_of, tars)):
                writer.write(sample)

    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = os.path.abspath("work")
    made("mosaic", mosaic)
    made("litdata", lambda folder: litdata.optimize(samples_of, tars, str(folder), chunk_bytes=size, num_workers=2))


def random_crop(sample: dict[str, Any]) -> tuple[Any, int]:
    """The ImageNet training crop, with Pillow, as torchvision does it."""
    from PIL import Image

    image = Image.open(io.BytesIO(sample["jpg"]))
    width, height = image.size
    for _ in range(10):
        area, ratio = image.width * image.height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        size = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if size[0] <= width and size[1] <= height:
            width, height = size
            break
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    crop = image.crop((left, top, left + width, top + height)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.array(crop), int(sample["cls"])


def write_table() -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    import jax_dataloader as jdl

    def write(folder: Path) -> None:
        rng, count = np.random.default_rng(0), TABLE_ROWS // SHARDS
        for number in range(SHARDS):
            columns = {f"x{n}": rng.random(count, np.float32) for n in range(8)}
            vectors = pa.FixedSizeListArray.from_arrays(rng.random(32 * count, np.float32), 32)
            table = pa.table({**columns, "vector": vectors, "label": rng.integers(0, 10, count)})
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=10_000)
        jdl.ParquetDataset(folder).save_index(folder / "index")

    made("table", write)


def write_examples() -> None:
    import jax_dataloader as jdl

    def write(folder: Path) -> None:
        import tensorflow as tf

        rng, (images, labels) = np.random.default_rng(0), fashion_mnist()
        for name, count in {"images": len(images), "numbers": EXAMPLES}.items():
            for number, rows in enumerate(np.array_split(np.arange(count), SHARDS)):
                with tf.io.TFRecordWriter(f"{folder}/{name}-{number}.tfrecord") as writer:
                    for row in rows:
                        features = (example := tf.train.Example()).features.feature
                        features["label"].int64_list.value.append(labels[row % len(labels)])
                        if name == "images":
                            features["image"].bytes_list.value.append(images[row].tobytes())
                        else:
                            features["dense"].float_list.value.extend(rng.random(13).tolist())
                            features["ids"].int64_list.value.extend(rng.integers(0, 10**6, 26).tolist())
                        writer.write(example.SerializeToString())
            jdl.TFRecordDataset(f"{folder}/{name}-*").save_index(folder / f"{name}.index")

    made("examples", write)


def link_examples() -> None:
    """Many links to one shard of all of Fashion-MNIST, and the index that a scan of them would give."""
    import jax_dataloader as jdl

    def write(folder: Path) -> None:
        (folder / "all").write_bytes(b"".join(path.read_bytes() for path in sorted(root().glob("examples/images-*"))))
        one, names = jdl.TFRecordDataset(folder / "all").shard_index, [f"{number:05}" for number in range(LINKS)]
        for name in names:
            (folder / name).symlink_to("all")
        arrays: Any = {name: np.tile(getattr(one, name), LINKS) for name in ["counts", "rows", "starts", "lengths"]}
        index = one._replace(names=names, sizes=one.sizes * LINKS, facts=one.facts * LINKS, **arrays)
        (folder / "index").write_bytes(index.to_bytes())

    write_examples()
    made("links", write)
