"""Image folders: resizing, the training crop, the caches, augmentation, and the memory of a long listing."""

import functools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import Bound, Figure, Race, Ratio, peak_memory
from benchmarks.races import _torch_recipe
from benchmarks.races._photos import (
    AREA,
    BATCH,
    CLASSES,
    LARGE,
    MEAN,
    PHOTOS,
    RATIO,
    SIDE,
    SMALL,
    STD,
    WORKERS,
    Epoch,
    Size,
    cut_photos,
    files_of,
    folder_of,
    images_per_second,
    link_a_million,
    with_pillow,
    worst_psnr,
)

CACHED, PORTABLE = "jax_dataloader, cached", "jax_dataloader, without the kernel"
SPEED, QUALITY = Figure("speed", "images/s", better="higher"), Figure("worst PSNR", "dB", better="higher")
FIRST = Figure("first epoch", "images/s", better="higher")


def ours(size: Size, image_size: int = SIDE, normalize: bool = False, **options: Any) -> Epoch:
    from jax_dataloader.loaders.image import ImageLoader

    sides = (image_size, image_size)
    loader = ImageLoader(folder_of(size), sides, normalize, batch_size=BATCH, num_workers=WORKERS, **options)
    return lambda: loader


def ours_cached(size: Size) -> Epoch:
    for _ in ours(size, cache="disk")():
        pass
    return ours(size, cache="disk")


def mlx_data(size: Size, crop: bool = False) -> Epoch:
    import mlx.data

    files = mlx.data.buffer_from_vector([{"image": path.encode(), "label": label} for path, label in files_of(size)])

    def epoch() -> Iterable[Any]:
        stream = files.shuffle().to_stream().load_image("image")
        if crop:
            stream = stream.image_random_area_crop("image", AREA, RATIO)
        for batch in stream.image_resize("image", SIDE, SIDE).batch(BATCH).prefetch(2 * WORKERS, WORKERS):
            yield batch["image"], batch["label"]

    return epoch


def spdl_pipeline(size: Size) -> Epoch:
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    files = files_of(size)
    resize = spdl.io.get_video_filter_desc(scale_width=SIDE, scale_height=SIDE, scale_algo="bilinear", scale_mode=None)

    def load(rows: list[tuple[str, int]]) -> tuple[Any, Any]:
        paths, labels = zip(*rows, strict=True)
        return spdl.io.to_numpy(spdl.io.load_image_batch(paths, width=None, height=None, filter_desc=resize)), labels

    def epoch() -> Iterable[Any]:
        builder = PipelineBuilder().add_source(random.sample(files, len(files))).aggregate(BATCH)
        pipeline = builder.pipe(load, concurrency=WORKERS).add_sink(2 * WORKERS).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def tf_data(size: Size, crop: bool = False) -> Epoch:
    import tensorflow as tf

    def decode_window(data: Any) -> Any:
        begin, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros((1, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=RATIO,
            area_range=AREA,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        return tf.io.decode_and_crop_jpeg(data, tf.concat([begin[:2], extent[:2]], 0), channels=3)

    def load(path: Any, label: Any) -> tuple[Any, Any]:
        data = tf.io.read_file(path)
        image = decode_window(data) if crop else tf.io.decode_jpeg(data, channels=3)
        return tf.saturate_cast(tf.image.resize(image, (SIDE, SIDE), antialias=not crop) + 0.5, tf.uint8), label

    paths, labels = map(list, zip(*files_of(size), strict=True))
    dataset = tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths)).map(load, WORKERS)
    return lambda: dataset.batch(BATCH).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def grain_threads(size: Size) -> Epoch:
    import grain

    rows = grain.MapDataset.source(files_of(size)).shuffle(seed=0).map(lambda row: (with_pillow(row[0]), row[1]))
    return lambda: rows.batch(BATCH).to_iter_dataset(grain.ReadOptions(WORKERS, prefetch_buffer_size=2 * WORKERS))


def torch_pillow(size: Size, load: Callable[[str], Any] = with_pillow, **options: Any) -> Epoch:
    from torch.utils import data

    files = files_of(size)

    class Photos:
        def __len__(self) -> int:
            return len(files)

        def __getitem__(self, row: int) -> tuple[Any, int]:
            return load(files[row][0]), files[row][1]

    loader = data.DataLoader(Photos(), BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True, **options)
    return lambda: loader


def decoding_alone(size: Size) -> float:
    import simplejpeg

    def decode(rows: list[tuple[str, int]]) -> tuple[Any, Any]:
        for path, _ in rows:
            simplejpeg.decode_jpeg(Path(path).read_bytes(), fastupsample=True, **scale)
        return np.empty(len(rows)), None

    scale = {"min_width": size[0] // 4, "min_height": size[1] // 4} if size == LARGE else {}
    files = files_of(size)
    batches = [files[start : start + BATCH] for start in range(0, len(files), BATCH)]
    with ThreadPoolExecutor(WORKERS) as pool:
        return images_per_second(size, lambda: pool.map(decode, batches))


def speeds(size: Size, build: Callable[[], Epoch]) -> dict[str, float]:
    """The median first epoch of three new loaders, and the fastest later epoch of the last."""
    firsts = []
    for _ in range(3):
        epoch = build()
        firsts.append(images_per_second(size, epoch, 0))
    return {FIRST.name: statistics.median(firsts), SPEED.name: images_per_second(size, epoch)}


def score(size: Size, build: Callable[[Size], Epoch]) -> dict[str, float]:
    return {QUALITY.name: worst_psnr(size, build(size))} | speeds(size, functools.partial(build, size))


def without_kernel(measure: Callable[[], dict[str, float]]) -> Callable[[], dict[str, float]]:
    def portably() -> dict[str, float]:
        os.environ["JAX_DATALOADER_IMAGES"] = "portable"
        return measure()

    return portably


def enter_all(race: Race, size: Size) -> None:
    race.ours()(functools.partial(score, size, ours))
    peers: dict[str, Callable[[Size], Epoch]] = {
        "mlx-data": mlx_data,
        "SPDL": spdl_pipeline,
        "tf.data": tf_data,
        "Grain": grain_threads,
        "torch": torch_pillow,
    }
    for name, build in peers.items():
        race.peer(name, once=name != "mlx-data")(functools.partial(score, size, build))
    race.limit("libjpeg-turbo, decoding alone")(functools.partial(decoding_alone, size))


small = Race(
    "photos",
    job="Decode and resize JPEGs",
    title="JPEG photos of 500 x 375",
    method="""64 cuts from the photos in Debian's mate-backgrounds, saved at quality 92 and linked 20 times each,
    become shuffled uint8 batches of 64 x 224 x 224 x 3 with 2 workers. The first epoch is the median of three new
    loaders, and the speed is that of the fastest later epoch in 1.5 s.
    Each library uses its own antialiased resize, bilinear where there is a
    choice; torch and Grain use Pillow, and SPDL the system's FFmpeg (Debian's libavdevice59). PSNR is that of the
    worst photo against Pillow's full decode and bilinear resize, with 100 dB for identical. The cached loader reads
    what an earlier one left with `cache="disk"`. The limit reads and decodes on 2 threads, and does not resize.""",
    figures=[SPEED, FIRST, QUALITY],
    targets=[
        Ratio(1.2, over="mlx-data"),
        Ratio(1.2, over="mlx-data", figure=FIRST.name),
        Ratio(2.5, over="torch"),
        Ratio(2, over="torch", of=PORTABLE),
        Ratio(10, over="mlx-data", of=CACHED),
        Bound(40, figure=QUALITY.name),
    ],
    rounds=3,
    prepare=functools.partial(cut_photos, SMALL),
)
enter_all(small, SMALL)
small.ours(PORTABLE)(without_kernel(functools.partial(score, SMALL, ours)))
small.ours(CACHED)(functools.partial(score, SMALL, ours_cached))

large = Race(
    "large-photos",
    title="JPEG photos of 1600 x 1200",
    method="""As for 500 x 375, with each cut linked 4 times. This package and the limit decode at a quarter of the
    size; the peers decode in full, as they do by default.""",
    figures=[SPEED, FIRST, QUALITY],
    targets=[Ratio(1.6, over="mlx-data"), Bound(40, figure=QUALITY.name)],
    rounds=3,
    prepare=functools.partial(cut_photos, LARGE),
)
enter_all(large, LARGE)

cropped = Race(
    "training-crop",
    title="The ImageNet training crop",
    method="""From each photo of 500 x 375, a random window of 8% to 100% of the area and proportions from 3/4 to 4/3
    becomes uint8 224 x 224 x 3, in shuffled batches of 64 with 2 workers. mlx-data uses `image_random_area_crop`,
    tf.data `decode_and_crop_jpeg` and a resize that is not antialiased, as its ImageNet recipe does, and torch Pillow,
    as torchvision does. Epochs are timed as for the plain resize. This package makes pixels
    for the window alone, and parses the whole file to check it. The cached loader cuts a new window each
    epoch from what an earlier one left with `cache="disk"`. PSNR is that of the worst of 256 crops against Pillow's
    full decode, crop and bilinear resize of the same window.""",
    figures=[SPEED, FIRST, QUALITY],
    targets=[
        Ratio(1.4, over=["mlx-data", "tf.data"]),
        Ratio(1.4, over=["mlx-data", "tf.data"], figure=FIRST.name),
        Ratio(2.5, over="torch"),
        Ratio(2, over="torch", of=PORTABLE),
        Ratio(2.5, over="mlx-data", of=CACHED),
        Bound(40, figure=QUALITY.name),
        Bound(40, figure=QUALITY.name, of=CACHED),
    ],
    rounds=3,
    job="JPEGs with the ImageNet crop",
    prepare=functools.partial(cut_photos, SMALL),
)


def our_crops(transform: Any = None, **options: Any) -> Epoch:
    import jax_dataloader as jdl

    crops = jdl.ImageFolder(folder_of(SMALL)).map(jdl.decode_images(SIDE, resize="random", **options))
    loader = jdl.DataLoader(crops, batch_size=BATCH, shuffle=True, num_workers=WORKERS, transform=transform)
    return lambda: ((batch["image"], batch["label"]) for batch in loader)


def worst_crop_psnr(**options: Any) -> float:
    """Each window is found from what becomes of a diagonal of points, given as boxes."""
    from PIL import Image

    import jax_dataloader as jdl

    paths = [path for path, _ in files_of(SMALL)[::5]]
    points = np.linspace(0, [*SMALL, *SMALL], 101)[:, None]
    across, down = points * [1, 0, 1, 0], points * [0, 1, 0, 1]
    boxes = np.broadcast_to(np.concatenate([across, down], 1), (len(paths), 101, 2, 4))
    step = jdl.decode_images(SIDE, resize="random", box_field="label", **options)
    batch, errors = jdl.ImageFolder(paths, labels=boxes).map(step)[:], []
    for path, image, moved in zip(paths, batch["image"], batch["label"], strict=True):
        ends = []
        for axis in range(2):
            inside = (moved[:, axis, axis] > 0) & (moved[:, axis, axis] < SIDE)
            ends.append(np.polyval(np.polyfit(moved[inside, axis, axis], points[inside, 0, axis], 1), [0, SIDE]))
        left, right, top, bottom = np.rint(ends).ravel()
        reference = Image.open(path).crop((left, top, right, bottom)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        errors.append(np.mean((image - np.asarray(reference, np.float32)) ** 2))
    assert len(errors) == 4 * PHOTOS
    return float(10 * np.log10(255**2 / max(*errors, 255**2 / 1e10)))


def first_and_best(build: Callable[[], Epoch]) -> dict[str, float]:
    images_per_second(SMALL, build(), 0)  # Imports are no part of the first epoch
    return speeds(SMALL, build)


@cropped.ours()
def cropped_ours() -> dict[str, float]:
    return {QUALITY.name: worst_crop_psnr()} | first_and_best(our_crops)


cropped.ours(PORTABLE)(without_kernel(cropped_ours))


@cropped.peer("mlx-data")
def cropped_mlx() -> dict[str, float]:
    return first_and_best(functools.partial(mlx_data, SMALL, crop=True))


@cropped.ours(CACHED)
def cropped_cached() -> dict[str, float]:
    images_per_second(SMALL, our_crops(cache="disk"), 0)
    os.sync()  # The kernel would write the cache out during the timing
    return {QUALITY.name: worst_crop_psnr(cache="disk")} | first_and_best(functools.partial(our_crops, cache="disk"))


@cropped.peer("tf.data")
def cropped_tf() -> dict[str, float]:
    return first_and_best(functools.partial(tf_data, SMALL, crop=True))


@cropped.peer("torch")
def cropped_torch() -> dict[str, float]:
    return first_and_best(lambda: torch_pillow(SMALL, lambda path: np.array(_torch_recipe.random_crop(path))))


recipe = Race(
    "imagenet-recipe",
    title="The whole ImageNet recipe",
    method="""The training crop, a flip, RandAugment with 2 operations at magnitude 9, normalising to float32, erasing
    in a quarter of the images, and mixup with one-hot labels of 1,000 classes. torch does so in its 2 workers as
    torchvision does: per image with Pillow, whose moves take the nearest pixel, then on tensors, with mixup in
    `collate_fn`. This package does all but the crop per batch with JAX, on the same cores that decode. The fastest
    epoch in 3 s counts.""",
    figures=[SPEED],
    targets=[Ratio(1.5, over="torch")],
    rounds=2,
    job="The whole ImageNet recipe",
    prepare=functools.partial(cut_photos, SMALL),
)


def recipe_speed(epoch: Epoch) -> float:
    images, labels = map(np.asarray, next(iter(epoch())))
    assert images.dtype == np.float32 and images.size == BATCH * SIDE * SIDE * 3 and -2.2 < images.min() < 0
    assert labels.shape == (BATCH, CLASSES) and np.allclose(labels.sum(1), 1)
    return images_per_second(SMALL, epoch, seconds=3)


@recipe.ours()
def recipe_ours() -> float:
    import jax_dataloader as jdl

    standardise = jdl.normalize([255 * mean for mean in MEAN], [255 * std for std in STD])
    steps = jdl.random_flip(), jdl.rand_augment(), standardise, jdl.random_erasing(), jdl.mixup(0.2, CLASSES)
    return recipe_speed(our_crops(jdl.Transform(field="image").chain(*steps)))


@recipe.peer("torch")
def recipe_torch() -> float:
    return recipe_speed(torch_pillow(SMALL, _torch_recipe.augmented, collate_fn=_torch_recipe.mixup))


augmented = Race(
    "augmented-photos",
    title="Photos with a random crop, a flip and normalising",
    method="""The photos of 500 x 375 are resized to 256 x 256, cropped at random to 224 x 224, flipped half the time
    and normalised per channel to float32. torch does so per image in its 2 workers, with Pillow and tensors as
    torchvision does. This package does so per batch with JAX, on the same cores that decode.""",
    figures=[SPEED],
    targets=[Ratio(2, over="torch")],
    prepare=functools.partial(cut_photos, SMALL),
)


def augmented_speed(epoch: Epoch) -> float:
    images = np.asarray(next(iter(epoch()))[0])
    assert images.dtype == np.float32 and images.size == BATCH * SIDE * SIDE * 3 and -2.2 < images.min() < 0
    return images_per_second(SMALL, epoch, seconds=3)


@augmented.ours()
def augmented_ours() -> float:
    from jax_dataloader.transforms import Transform, normalize, random_crop, random_flip

    steps = Transform().add(random_crop(SIDE)).add(random_flip()).add(normalize(MEAN, STD))
    return augmented_speed(ours(SMALL, 256, normalize=True, transform=steps))


@augmented.peer("torch")
def augmented_torch() -> float:
    import torch
    from PIL import Image

    mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))

    def load(path: str) -> Any:
        left, top = random.randint(0, 256 - SIDE), random.randint(0, 256 - SIDE)
        image = Image.open(path).resize((256, 256), Image.Resampling.BILINEAR)
        image = image.crop((left, top, left + SIDE, top + SIDE))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div_(255).sub_(mean).div_(std)

    return augmented_speed(torch_pillow(SMALL, load))


LISTERS: dict[str, dict[str, Any]] = {
    "jax_dataloader": {},
    "jax_dataloader, 4 threads": {"num_workers": 4},
    "jax_dataloader, 4 processes": {"num_workers": 4, "worker_type": "process"},
}

listing = Race(
    "million-files",
    title="Listing 1,000,000 image files",
    method="""1,000 folders of 1,000 files, named as ImageNet's are, are listed and 40 batches are read. Memory is what
    the process and its workers hold then, with shared pages counted once, less what they hold for one of the folders.
    Worker processes map one shared copy of the listing, of which only the pages that they touch are counted.
    The peak is the main process's rise while it lists.""",
    figures=[Figure("memory", "MB"), Figure("peak", "MB"), Figure("listing", "s")],
    targets=[*(Bound(150, of=name) for name in LISTERS), Bound(150, figure="peak")],
    prepare=link_a_million,
    slow=True,
)


def list_a_million(**options: Any) -> dict[str, float]:
    from jax_dataloader.loaders.image import ImageLoader

    def memory_after_reading(loader: ImageLoader) -> float:
        batches = iter(loader)
        for _ in range(40):
            next(batches)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return float(sum(process.memory_full_info().pss for process in family)) / 1e6

    folder = link_a_million()
    with ImageLoader(folder / "n00000000", (8, 8), batch_size=16, **options) as loader:
        base = memory_after_reading(loader)
    with ImageLoader(folder, (8, 8), batch_size=16, **options) as loader:
        resident, start = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
        assert len(loader) * 16 == 1_000_000
        seconds, peak = time.perf_counter() - start, peak_memory() - resident
        return {"memory": memory_after_reading(loader) - base, "peak": peak, "listing": seconds}


for name, options in LISTERS.items():
    listing.ours(name)(functools.partial(list_a_million, **options))
