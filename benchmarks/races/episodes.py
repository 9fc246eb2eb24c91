"""Windows over arrays and over a Zarr store, and images in TFDS folders."""

import functools
import itertools
import shutil
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import OURS, Bound, Figure, Race, Ratio, data_folder, median_seconds, private_memory
from benchmarks.races import _photos as photos

EPISODES, STEPS, CHUNK, ACTION = 1000, 200, 16, 14

action_windows = Race(
    "action-windows",
    title="Windows of 16 actions",
    method="""1,000 episodes of 200 steps in arrays, each step with a state and an action of 14 float32. A row is its
    state and 16 actions, in shuffled host batches of 256 with no workers. NumPy gathers the same values by
    indexing, from a permutation of the valid rows. With clamped edges it also clips the rows and makes the mask. The
    epochs take turns, and a figure is our share of NumPy's speed, as the median of 15 turns.""",
    figures=[Figure("dropped edges", "%", "higher"), Figure("clamped edges", "%", "higher"), Figure("epoch", "ms")],
    targets=[Bound(50), Bound(50, figure="clamped edges")],
)


@action_windows.ours()
def action_windows_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    rng, episode = np.random.default_rng(0), np.arange(EPISODES).repeat(STEPS)
    state, action = rng.random((2, len(episode), ACTION), np.float32)
    lasts, offsets = (episode + 1) * STEPS - 1, np.arange(CHUNK)
    whole = np.flatnonzero(np.arange(len(episode)) + CHUNK - 1 <= lasts)

    def by_numpy(edges: str) -> Iterable[Any]:
        order = rng.permutation(whole if edges == "drop" else len(episode))
        for start in range(0, len(order), 256):
            wanted = (rows := order[start : start + 256])[:, None] + offsets
            if edges == "drop":
                yield state[rows], action[wanted]
            else:
                clipped = np.minimum(wanted, lasts[rows, None])
                yield state[rows], action[clipped], clipped != wanted

    def seconds(batches: Iterable[Any]) -> float:
        return median_seconds(lambda: deque(batches, maxlen=0), repeat=1, warmup=0)

    figures, source = {}, jdl.as_source({"state": state, "action": action})
    for edges, name in [("clamp", "clamped edges"), ("drop", "dropped edges")]:
        windows = source.windows({"action": range(CHUNK)}, groups=episode, edges=edges)
        assert len(windows) == (len(whole) if edges == "drop" else len(episode))
        loader = jdl.DataLoader(windows, batch_size=256, shuffle=True)
        turns = [(seconds(by_numpy(edges)), seconds(loader)) for _ in range(15)]
        figures[name] = 100 * statistics.median(theirs / ours for theirs, ours in turns)
    return figures | {"epoch": 1e3 * statistics.median(ours for _, ours in turns)}


def tfds_folder(file_format: str) -> Path:
    return data_folder("tfds") / file_format / "photos" / "1.0.0"


def write_tfds() -> None:
    photos.cut_photos(photos.SMALL)
    for file_format in ["tfrecord", "array_record"]:
        if not tfds_folder(file_format).exists():
            from tools.tfds_writer import F, write

            features = {"image": F.Image(encoding_format="jpeg"), "label": F.ClassLabel(num_classes=photos.PHOTOS)}
            rows = [{"image": path, "label": label} for path, label in photos.files_of(photos.SMALL)]
            write(tfds_folder(file_format).parents[1], "photos", features, {"train": rows}, file_format, shards=8)


TF_DATA, ON_ARRAY_RECORDS = "TFDS with tf.data", f"{OURS}, ArrayRecord"

tfds_images = Race(
    "tfds-images",
    job="Crop images from a TFDS folder",
    title="TFDS images with the random crop",
    method="""1,280 JPEGs of 500 x 375 that TFDS wrote in eight shards, shuffled and given the ImageNet crop to 224 in
    batches of 64, with two workers. TFDS reads its TFRecords with decoding skipped and a shuffle buffer, and tf.data
    decodes only the crop and resizes it without antialiasing, as TFDS's guide to decoding advises. Grain reads
    `as_data_source` on the ArrayRecords with decoding skipped, and crops with Pillow in threads. The figure is the
    fastest epoch after the first.""",
    figures=[Figure("speed", "images/s", "higher")],
    targets=[Ratio(1.3, over=TF_DATA), Ratio(2, over="Grain", of=ON_ARRAY_RECORDS)],
    prepare=write_tfds,
)


def speed_of(batches: Callable[[], Iterable[Any]]) -> float:
    def epoch() -> Iterable[tuple[Any, Any]]:
        return ((batch["image"], batch["label"]) for batch in batches())

    assert {np.shape(images)[1:] for images, _ in epoch()} == {(photos.SIDE, photos.SIDE, 3)}
    return photos.images_per_second(photos.SMALL, epoch)


def tfds_ours(file_format: str) -> float:
    import jax_dataloader as jdl

    crops = jdl.TFDSDataset(tfds_folder(file_format), "train").map(jdl.decode_images(photos.SIDE, resize="random"))
    loader = jdl.DataLoader(crops, batch_size=photos.BATCH, shuffle=True, num_workers=photos.WORKERS)
    return speed_of(lambda: loader)


tfds_images.ours()(functools.partial(tfds_ours, "tfrecord"))
tfds_images.ours(ON_ARRAY_RECORDS)(functools.partial(tfds_ours, "array_record"))


@tfds_images.peer(TF_DATA)
def tfds_with_tf_data() -> float:
    import tensorflow as tf

    from tools.tfds_writer import tfds

    def crop(row: Any) -> Any:
        begin, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(row["image"]),
            tf.zeros((1, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=photos.RATIO,
            area_range=photos.AREA,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.io.decode_and_crop_jpeg(row["image"], tf.concat([begin[:2], extent[:2]], 0), channels=3)
        return row | {"image": tf.saturate_cast(tf.image.resize(window, (photos.SIDE, photos.SIDE)) + 0.5, tf.uint8)}

    builder = tfds.builder_from_directory(tfds_folder("tfrecord"))
    config, decoders = tfds.ReadConfig(enable_ordering_guard=False), {"image": tfds.decode.SkipDecoding()}
    rows = builder.as_dataset("train", shuffle_files=True, decoders=decoders, read_config=config)
    batches = rows.shuffle(1000).map(crop, tf.data.AUTOTUNE).batch(photos.BATCH).prefetch(tf.data.AUTOTUNE)
    return speed_of(batches.as_numpy_iterator)


@tfds_images.peer("Grain")
def tfds_with_grain() -> float:
    import io

    import grain
    from PIL import Image

    from tools.tfds_writer import tfds

    def crop(row: Any, rng: np.random.Generator) -> Any:
        image = Image.open(io.BytesIO(row["image"]))
        area, ratio = rng.uniform(*photos.AREA) * image.width * image.height, np.exp(rng.uniform(*np.log(photos.RATIO)))
        width, height = min((area * ratio) ** 0.5, image.width), min((area / ratio) ** 0.5, image.height)
        left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
        box = left, top, left + width, top + height
        return row | {"image": np.asarray(image.resize((photos.SIDE, photos.SIDE), Image.Resampling.BILINEAR, box))}

    builder = tfds.builder_from_directory(tfds_folder("array_record"))
    source = builder.as_data_source("train", decoders={"image": tfds.decode.SkipDecoding()})
    batches = grain.MapDataset.source(source).seed(0).shuffle().random_map(crop).batch(photos.BATCH)
    return speed_of(lambda: batches.to_iter_dataset(grain.ReadOptions(photos.WORKERS, 2 * photos.WORKERS)))


TIMES, TIMES_IN_CHUNK, GRID, FORECASTS = 4096, 8, (4, 64, 128), 16
LARGER = f"{OURS}, a store 3 times as large"


def store_of(times: int) -> Path:
    return data_folder("weather") / f"{times}.zarr"


def write_stores() -> None:
    """Every chunk is a link to the first, so that the stores take little room."""
    import xarray as xr

    values = np.random.default_rng(0).normal(size=(TIMES_IN_CHUNK, *GRID)).cumsum(-1).round(1).astype(np.float32)
    for times in [TIMES, 3 * TIMES]:
        if not (store := store_of(times)).exists():
            import zarr

            shutil.rmtree(partial := store.with_suffix(".partial"), ignore_errors=True)
            data = xr.Dataset({"heat": (("time", "level", "lat", "lon"), values)})
            data.to_zarr(partial, zarr_format=2, encoding={"heat": {"chunks": values.shape}})
            zarr.open_array(partial / "heat", mode="r+").resize((times, *GRID))
            zarr.consolidate_metadata(partial)
            for chunk in range(1, times // TIMES_IN_CHUNK):
                (partial / f"heat/{chunk}.0.0.0").hardlink_to(partial / "heat/0.0.0.0")
            partial.rename(store)


zarr_windows = Race(
    "zarr-windows",
    job="Shuffle windows of a weather store",
    title="Windows of three steps from a Zarr store",
    method="""4,096 times of a 4 x 64 x 128 float32 grid (537 MB), which xarray wrote in compressed chunks of 8.
    We give one shuffled epoch in batches of 16, with no workers, and count the chunks read and the most private memory
    gained. The speed is that of the next epoch, since the first also pays for fresh memory. torch's `DataLoader` calls
    `isel` on the store, opened without Dask, in two workers, and is timed over 30 batches once they run.""",
    figures=[Figure("speed", "windows/s", "higher"), Figure("reads of each chunk", "times"), Figure("memory", "MB")],
    targets=[
        Ratio(3, over="torch"),
        Bound(1.5, figure="reads of each chunk"),
        Ratio(0.9, of=LARGER, over=OURS, figure="memory"),
    ],
    prepare=write_stores,
)


def zarr_windows_ours(times: int) -> dict[str, float]:
    import jax_dataloader as jdl

    loader = jdl.DataLoader(jdl.XarrayDataset(store_of(times)).windows(3), batch_size=FORECASTS, shuffle=True)
    before = private_memory()
    most = max(private_memory() for step, _ in enumerate(loader) if step % 50 == 0)
    stats = loader.stats()
    assert stats["rows"] == times - 2
    figures = {"reads of each chunk": stats["chunks_read"] * TIMES_IN_CHUNK / times, "memory": most - before}
    if times == TIMES:
        figures["speed"] = stats["rows"] / median_seconds(lambda: deque(loader, maxlen=0), repeat=1, warmup=0)
    return figures


zarr_windows.ours()(functools.partial(zarr_windows_ours, TIMES))
zarr_windows.ours(LARGER)(functools.partial(zarr_windows_ours, 3 * TIMES))


class Forecasts:
    """Opens the store in each worker, because Zarr's threads do not survive a fork."""

    @functools.cached_property
    def data(self) -> Any:
        import xarray as xr

        return xr.open_zarr(store_of(TIMES), chunks=None)

    def __len__(self) -> int:
        return TIMES - 2

    def __getitem__(self, row: int) -> Any:
        return self.data.isel(time=slice(row, row + 3))["heat"].values


@zarr_windows.peer("torch")
def zarr_windows_torch() -> float:
    from torch.utils import data

    rows: Any = Forecasts()
    batches = iter(data.DataLoader(rows, FORECASTS, shuffle=True, num_workers=2))
    next(batches), next(batches)
    start = time.perf_counter()
    return sum(map(len, itertools.islice(batches, 30))) / (time.perf_counter() - start)
