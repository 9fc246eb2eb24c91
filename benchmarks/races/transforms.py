"""Augmentation alone, on pixels that are already in memory."""

import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import Figure, Race, Ratio, median_seconds

ROWS, BATCH = 1280, 64
MEAN, STD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)
JOBS = ["crop, flip, normalise", "resized crop", "rotation", "resize"]

augmentation = Race(
    "augmentation",
    title="Augmenting images in memory",
    method="""1,280 uint8 images of 256 x 256 x 3, shuffled into batches of 64, with no decoding. The jobs are a random
    crop to 224 x 224 with a flip and normalising to float32; a random window of 30% to 100% of the area, enlarged to
    256 x 256; a bilinear rotation of up to 20 degrees; and an antialiased resize to 224 x 224. torch does each per
    image with Pillow, as torchvision does, in 2 persistent workers. This package does each per batch with JAX on the
    CPU, with no workers, and waits for every batch. The median of three epochs, after a first that compiles.""",
    figures=[Figure(job, "images/s", better="higher") for job in JOBS],
    targets=[Ratio(2, over="torch")],
)


def pixels() -> NDArray[np.uint8]:
    return np.tile(np.random.default_rng(0).integers(0, 256, (BATCH, 256, 256, 3), np.uint8), (ROWS // BATCH, 1, 1, 1))


def images_per_second(loader: Iterable[Any]) -> float:
    def epoch() -> None:
        assert sum(len(np.asarray(images)) for images in loader) == ROWS

    return ROWS / median_seconds(epoch, repeat=3)


@augmentation.ours()
def ours() -> dict[str, float]:
    import jax_dataloader as jdl

    images = pixels()
    transforms = [
        jdl.Transform().chain(jdl.random_crop(224), jdl.random_flip(), jdl.normalize(MEAN, STD)),
        jdl.random_resized_crop((0.3, 1)),
        jdl.random_rotation((-20, 20)),
        jdl.resize(224),
    ]
    return {
        job: images_per_second(jdl.DataLoader(images, batch_size=BATCH, shuffle=True, transform=transform))
        for job, transform in zip(JOBS, transforms, strict=True)
    }


@augmentation.peer("torch")
def torch_with_pillow() -> dict[str, float]:
    import torch
    from PIL import Image

    pictures, bilinear = [Image.fromarray(image) for image in pixels()], Image.Resampling.BILINEAR
    mean, std = torch.tensor(MEAN)[:, None, None], torch.tensor(STD)[:, None, None]

    def tensor(picture: Image.Image) -> Any:
        return torch.from_numpy(np.array(picture))

    def crop_flip_normalise(picture: Image.Image) -> Any:
        left, top = random.randint(0, 32), random.randint(0, 32)
        picture = picture.crop((left, top, left + 224, top + 224))
        if random.random() < 0.5:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return tensor(picture).permute(2, 0, 1).contiguous().float().sub_(mean).div_(std)

    def resized_crop(picture: Image.Image) -> Any:
        side = 256 * random.uniform(0.3, 1) ** 0.5
        left, top = random.uniform(0, 256 - side), random.uniform(0, 256 - side)
        return tensor(picture.resize((256, 256), bilinear, (left, top, left + side, top + side)))

    class Augmented:
        def __init__(self, augment: Callable[[Image.Image], Any]) -> None:
            self.augment = augment

        def __len__(self) -> int:
            return ROWS

        def __getitem__(self, row: int) -> Any:
            return self.augment(pictures[row])

    jobs: list[Callable[[Image.Image], Any]] = [
        crop_flip_normalise,
        resized_crop,
        lambda picture: tensor(picture.rotate(random.uniform(-20, 20), bilinear)),
        lambda picture: tensor(picture.resize((224, 224), bilinear)),
    ]
    return {
        name: images_per_second(
            torch.utils.data.DataLoader(Augmented(job), BATCH, shuffle=True, num_workers=2, persistent_workers=True)
        )
        for name, job in zip(JOBS, jobs, strict=True)
    }
