"""Shards read where they lie: speed, bytes and requests behind a slow server."""

import importlib
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import Bound, Figure, Race, Ratio, median_seconds
from benchmarks.races._photos import BATCH, SIDE, WORKERS
from benchmarks.races._shards import (
    EXAMPLES,
    LINKS,
    PHOTOS,
    SHARDS,
    TABLE_ROWS,
    TARS,
    convert_photos,
    import_mosaic,
    keep_to_loopback,
    link_examples,
    photo_files,
    random_crop,
    root,
    seconds_to_make,
    slow_server,
    write_examples,
    write_photos,
    write_table,
)

SERVER = """The server is another process on the same cores. It waits 30 ms before each reply and sends 50 MB/s on each
connection. Caches are cold, and ours has a saved index."""
LOCAL, EARLY = "jax_dataloader, local folder", "jax_dataloader, step 10"
PEER_WORKERS, ROWS_BATCH = 4, 256
LARGE = f"jax_dataloader, batch of {ROWS_BATCH}"


def imported() -> Any:
    """The package, with what it imports on first use, since no contestant's imports are timed."""
    for name in ["obstore.store", "filelock", "xxhash", "braceexpand", "pyarrow.parquet", "pandas", "PIL.Image"]:
        importlib.import_module(name)
    return importlib.import_module("jax_dataloader")


def rate(count: int, epoch: Callable[[str], Iterable[Any]]) -> float:
    """Rows a second, from opening the data to the last of the arrays that `epoch` gives for the server's URL."""
    with slow_server() as (url, _):
        began = time.perf_counter()
        assert sum(len(np.asarray(batch)) for batch in epoch(url)) == count
        return count / (time.perf_counter() - began)


photos = Race(
    "tar-photos",
    title="Photos from tar files on a slow server",
    job="Photos from tar files in a bucket",
    method=f"""{PHOTOS:,} JPEGs of 500 x 375 in {SHARDS} tar files, shuffled, with the random ImageNet crop to {SIDE} x
    {SIDE} in batches of {BATCH}. Timed from opening the data to the end of the first epoch. {SERVER} Ours has {WORKERS}
    threads. The peers crop with Pillow in {PEER_WORKERS} PyTorch workers, so that some decode while others wait.
    LitData and Mosaic read their own formats through the S3 protocol. "Preparing" is the conversion from local tar
    files for them, and making the index for us.""",
    figures=[Figure("first epoch", "images/s", better="higher"), Figure("preparing", "s")],
    targets=[
        Ratio(2.5, over="webdataset"),
        Ratio(0.8, over=LOCAL),
        Ratio(1, over=["LitData", "Mosaic streaming", "Hugging Face streaming"]),
    ],
    prepare=convert_photos,
    rounds=3,
)


def our_crops(jdl: Any, source: Any, field: str) -> Iterable[Any]:
    crops = source.map(jdl.decode_images(SIDE, field=field, resize="random"))
    return (batch[field] for batch in jdl.DataLoader(crops, batch_size=BATCH, shuffle=True, num_workers=WORKERS))


def torch_crops(dataset: Any, loader: Any = None) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return (images for images, _ in (loader or DataLoader)(dataset, batch_size=BATCH, num_workers=PEER_WORKERS))


@photos.ours()
def photos_remote() -> dict[str, float]:
    jdl = imported()
    speed = rate(
        PHOTOS, lambda url: our_crops(jdl, jdl.TarDataset(f"{url}/{TARS}", index=f"{url}/index/photos"), "jpg")
    )
    return {"first epoch": speed, "preparing": seconds_to_make("index")}


@photos.ours(LOCAL)
def photos_local() -> float:
    jdl, (paths, labels) = imported(), zip(*photo_files(), strict=True)
    return rate(PHOTOS, lambda url: our_crops(jdl, jdl.ImageFolder(list(paths), labels=np.array(labels)), "image"))


@photos.peer("webdataset")
def photos_webdataset() -> float:
    import webdataset

    importlib.import_module("torch.utils.data")

    def epoch(url: str) -> Iterable[Any]:
        return torch_crops(webdataset.WebDataset(f"{url}/{TARS}", shardshuffle=SHARDS).shuffle(1000).map(random_crop))

    return rate(PHOTOS, epoch)


@photos.peer("LitData", once=True)
def photos_litdata() -> dict[str, float]:
    keep_to_loopback()
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no option for plain HTTP

    def epoch(url: str) -> Iterable[Any]:
        options = {"cache_dir": os.path.abspath("cache"), "storage_options": {"endpoint_url": url}}
        dataset = litdata.StreamingDataset("s3://litdata", shuffle=True, transform=random_crop, **options)
        return torch_crops(dataset, litdata.StreamingDataLoader)

    return {"first epoch": rate(PHOTOS, epoch), "preparing": seconds_to_make("litdata")}


@photos.peer("Mosaic streaming", once=True)
def photos_mosaic() -> dict[str, float]:
    streaming = import_mosaic()

    class Crops(streaming.StreamingDataset):  # type: ignore[misc, name-defined]
        def __getitem__(self, row: int) -> tuple[Any, int]:
            return random_crop(super().__getitem__(row))

    def epoch(url: str) -> Iterable[Any]:
        dataset = Crops(remote="s3://mosaic", local=os.path.abspath("cache"), shuffle=True, batch_size=BATCH)
        dataset.streams[0]._downloader.clean_up()  # Or the forked workers would share one open connection
        return torch_crops(dataset)

    return {"first epoch": rate(PHOTOS, epoch), "preparing": seconds_to_make("mosaic")}


def hugging_face_stream(format: str, urls: list[str], buffer_size: int) -> Any:
    import datasets

    stream = datasets.load_dataset(format, data_files=urls, split="train", streaming=True)
    return stream.shuffle(seed=0, buffer_size=buffer_size)


@photos.peer("Hugging Face streaming", once=True)
def photos_hugging_face() -> float:
    keep_to_loopback()
    import datasets
    from torch.utils.data import DataLoader

    def epoch(url: str) -> Iterable[Any]:
        def crop(row: dict[str, Any]) -> dict[str, Any]:
            return {"crop": random_crop(row | {"jpg": row["jpg"]["bytes"]})}

        stream = hugging_face_stream("webdataset", [f"{url}/photos/{number}.tar" for number in range(SHARDS)], 1000)
        stream = stream.cast_column("jpg", datasets.Image(decode=False)).map(crop, remove_columns=["jpg"])
        return (batch["crop"][0] for batch in DataLoader(stream, batch_size=BATCH, num_workers=PEER_WORKERS))

    return rate(PHOTOS, epoch)


rows = Race(
    "parquet-rows",
    title="Parquet rows on a slow server",
    job="Rows from Parquet files in a bucket",
    method=f"""{TABLE_ROWS:,} rows of 8 numbers, a vector of 32 and a label, in {SHARDS} files, in row groups of 10,000.
    Timed from opening the data to the end of the first shuffled epoch, as NumPy batches of {ROWS_BATCH}. {SERVER}
    Hugging Face shuffles the files and a buffer of 10,000 rows, and batches with `with_format("numpy").iter`.""",
    figures=[Figure("first epoch", "rows/s", better="higher")],
    targets=[Ratio(5, over="Hugging Face streaming")],
    prepare=write_table,
)


@rows.ours()
def rows_ours() -> float:
    jdl = imported()

    def epoch(url: str) -> Iterable[Any]:
        source = jdl.ParquetDataset(f"{url}/table/{{0..{SHARDS - 1}}}.parquet", index=f"{url}/table/index")
        return (batch["vector"] for batch in jdl.DataLoader(source, batch_size=ROWS_BATCH, shuffle=True))

    return rate(TABLE_ROWS, epoch)


@rows.peer("Hugging Face streaming")
def rows_hugging_face() -> float:
    def epoch(url: str) -> Iterable[Any]:
        stream = hugging_face_stream("parquet", [f"{url}/table/{number}.parquet" for number in range(SHARDS)], 10_000)
        return (batch["vector"] for batch in stream.with_format("numpy").iter(ROWS_BATCH))

    keep_to_loopback()
    importlib.import_module("datasets")
    return rate(TABLE_ROWS, epoch)


records = Race(
    "tfrecords",
    job="Read local TFRecords",
    title="Local TFRecords",
    method=f"""Two sets of {SHARDS} local files of `tf.train.Example`s: Fashion-MNIST's 60,000 images as raw bytes, and
    {EXAMPLES:,} rows of 13 floats and 26 integers. Timed from opening the files to the end of a shuffled epoch of
    parsed NumPy batches of {ROWS_BATCH}, as the median of three. Ours has a saved index. tf.data reads the files in
    parallel, shuffles a buffer of 10,000, parses whole batches in parallel and prefetches.""",
    figures=[Figure("images", "rows/s", better="higher"), Figure("numbers", "rows/s", better="higher")],
    targets=[Ratio(1, over="tf.data"), Ratio(1, over="tf.data", figure="numbers")],
    prepare=write_examples,
)


def record_rates(epoch: Callable[[str], Iterable[Any]]) -> dict[str, float]:
    def run(name: str, count: int) -> None:
        assert sum(len(batch["label"]) for batch in epoch(name)) == count

    counts = {"images": 60_000, "numbers": EXAMPLES}
    return {name: count / median_seconds(partial(run, name, count), repeat=3) for name, count in counts.items()}


@records.ours()
def records_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    def decode(batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"image": np.frombuffer(b"".join(batch["image"]), np.uint8).reshape(-1, 784)}

    def epoch(name: str) -> Iterable[Any]:
        source = jdl.TFRecordDataset(root() / f"examples/{name}-*", index=root() / f"examples/{name}.index")
        mapped = source.map(decode, batched=True) if name == "images" else source
        return jdl.DataLoader(mapped, batch_size=ROWS_BATCH, shuffle=True)

    return record_rates(epoch)


@records.peer("tf.data")
def records_tf() -> dict[str, float]:
    import tensorflow as tf

    def parse(name: str, batch: Any) -> Any:
        feature = tf.io.FixedLenFeature
        if name == "numbers":
            spec = {"dense": feature([13], tf.float32), "ids": feature([26], tf.int64), "label": feature([], tf.int64)}
            return tf.io.parse_example(batch, spec)
        parsed = tf.io.parse_example(batch, {"image": feature([], tf.string), "label": feature([], tf.int64)})
        return parsed | {"image": tf.io.decode_raw(parsed["image"], tf.uint8)}

    def epoch(name: str) -> Any:
        files, auto = list(map(str, root().glob(f"examples/{name}-*"))), tf.data.AUTOTUNE
        batches = tf.data.TFRecordDataset(files, num_parallel_reads=auto).shuffle(10_000).batch(ROWS_BATCH)
        return batches.map(partial(parse, name), num_parallel_calls=auto).prefetch(auto).as_numpy_iterator()

    return record_rates(epoch)


traffic = Race(
    "shard-traffic",
    title="What four hosts fetch",
    method=f"""The photos' tar files, for one shuffled epoch at a global batch of {BATCH}, on four `jax.distributed`
    processes that each have a cache of their own. The mix takes 70% of its rows from five files and 30% from the other
    three. The server counts bytes and requests, those for the index and for sizes included. "Second epoch" is what one
    host alone fetches once its cache holds the first.""",
    figures=[
        Figure("fetched", "x the data"),
        Figure("fetched by a mix", "x the data"),
        Figure("mean request", "kB", better="higher"),
        Figure("second epoch", "bytes"),
    ],
    targets=[Bound(1.15), Bound(1.3, "fetched by a mix"), Bound(256, "mean request"), Bound(0, "second epoch")],
    prepare=write_photos,
)


def labels_from(url: str, names: str, cache: str) -> Any:
    import jax_dataloader as jdl

    return jdl.TarDataset(f"{url}/photos/{names}.tar", index=f"{url}/index/photos", cache_dir=cache).select("cls")


def host(url: str, address: str, number: int, barrier: Any) -> None:
    import jax

    import jax_dataloader as jdl

    jax.distributed.initialize(
        address, 4, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    for parts in [["{0..7}"], ["{0..4}", "{5..7}"]]:
        sources = [labels_from(url, names, f"cache-{number}-{len(parts)}") for names in parts]
        source = jdl.MixedDataset(sources, [0.7, 0.3]) if len(parts) > 1 else sources[0]
        list(jdl.DataLoader(source, batch_size=BATCH, shuffle=True, drop_last=True, sharding=mesh))
        barrier.wait()
        barrier.wait()  # In between, the server is asked for its counts


@traffic.ours()
def traffic_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    context, size = multiprocessing.get_context("spawn"), sum(map(os.path.getsize, root().glob("photos/*.tar")))
    barrier, counts = context.Barrier(5, timeout=120), []
    with slow_server() as (url, served):
        hosts = [context.Process(target=host, args=(url, address, number, barrier)) for number in range(4)]
        for process in hosts:
            process.start()
        for _ in range(2):
            barrier.wait()
            counts.append(served())
            barrier.wait()
        loader = jdl.DataLoader(labels_from(url, "{0..7}", "alone"), batch_size=BATCH, shuffle=True)
        for _ in range(2):
            list(loader)
            counts.append(served())
    (plain, _), (both, requests), (first, _), (second, _) = counts
    return {
        "fetched": plain / size,
        "fetched by a mix": (both - plain) / size,
        "mean request": both / requests / 1e3,
        "second epoch": second - first,
    }


resume = Race(
    "shard-resume",
    title="Resuming in mid-epoch with a cold cache",
    method=f"""{LINKS:,} TFRecord shards of 50 MB, which are links to one file of Fashion-MNIST: 2.6 billion rows. Timed
    from opening the source to the first shuffled batch of {BATCH} after `set_state` at step 10
    million, and at step 10. Each row of a batch lies in another block of 1 MB, so a larger batch takes longer.
    {SERVER}""",
    figures=[Figure("first batch", "s")],
    targets=[Bound(2), Ratio(0.8, over=EARLY), Bound(2, of=LARGE)],
    prepare=link_examples,
    rounds=3,
)


def resume_at(step: int, size: int) -> float:
    jdl = imported()

    def loader(url: str) -> Any:
        source = jdl.TFRecordDataset(f"{url}/links/{{00000..{LINKS - 1}}}", index=f"{url}/links/index")
        return jdl.DataLoader(source, batch_size=size, shuffle=True)

    with slow_server() as (url, _):
        state = loader(url).get_state() | {"row": step * size, "step": step}
        began = time.perf_counter()
        resumed = loader(url)
        resumed.set_state(state)
        batch = next(resumed)
        seconds = time.perf_counter() - began
        assert resumed.get_state()["row"] == (step + 1) * size and len(batch["label"]) == size
        return seconds


resume.ours()(partial(resume_at, 10_000_000, BATCH))
resume.ours(EARLY)(partial(resume_at, 10, BATCH))
resume.ours(LARGE)(partial(resume_at, 10_000_000, ROWS_BATCH))
