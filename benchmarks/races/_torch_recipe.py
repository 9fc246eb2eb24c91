"""The ImageNet recipe with Pillow and torch, in the steps and the order that torchvision takes."""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.races._photos import AREA, CLASSES, MEAN, RATIO, SIDE, STD

STRENGTH = 9 / 30


def random_window(size: tuple[int, int], area: tuple[float, float], ratio: tuple[float, float]) -> tuple[int, ...]:
    """Left, top, right and bottom."""
    width, height = size
    for _ in range(10):
        pixels, shape = width * height * random.uniform(*area), math.exp(random.uniform(*map(math.log, ratio)))
        wide, tall = round(math.sqrt(pixels * shape)), round(math.sqrt(pixels / shape))
        if wide <= width and tall <= height:
            left, top = random.randint(0, width - wide), random.randint(0, height - tall)
            return left, top, left + wide, top + tall
    return 0, 0, width, height


def random_crop(path: str) -> Image.Image:
    with Image.open(path) as image:
        left, top, right, bottom = random_window(image.size, AREA, RATIO)
        return image.crop((left, top, right, bottom)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)


def affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


OPERATIONS: list[Callable[[Image.Image, float], Image.Image]] = [
    lambda image, amount: image,
    lambda image, amount: affine(image, 1, 0.3 * amount, 0, 0, 1, 0),
    lambda image, amount: affine(image, 1, 0, 0, 0.3 * amount, 1, 0),
    lambda image, amount: affine(image, 1, 0, int(150 / 331 * SIDE * amount), 0, 1, 0),
    lambda image, amount: affine(image, 1, 0, 0, 0, 1, int(150 / 331 * SIDE * amount)),
    lambda image, amount: image.rotate(30 * amount),
    lambda image, amount: ImageEnhance.Brightness(image).enhance(1 + 0.9 * amount),
    lambda image, amount: ImageEnhance.Color(image).enhance(1 + 0.9 * amount),
    lambda image, amount: ImageEnhance.Contrast(image).enhance(1 + 0.9 * amount),
    lambda image, amount: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * amount),
    lambda image, amount: ImageOps.posterize(image, 8 - round(4 * STRENGTH)),
    lambda image, amount: ImageOps.solarize(image, round(255 * (1 - STRENGTH))),
    lambda image, amount: ImageOps.autocontrast(image),
    lambda image, amount: ImageOps.equalize(image),
]


def augmented(path: str) -> Any:
    import torch

    image = random_crop(path)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    for operation in random.choices(OPERATIONS, k=2):
        image = operation(image, random.choice([-STRENGTH, STRENGTH]))
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div_(255)
    tensor.sub_(torch.tensor(MEAN)[:, None, None]).div_(torch.tensor(STD)[:, None, None])
    if random.random() < 0.25:
        left, top, right, bottom = random_window((SIDE, SIDE), (0.02, 0.33), (0.3, 3.3))
        tensor[:, top:bottom, left:right] = 0
    return tensor


def mixup(rows: list[tuple[Any, int]]) -> tuple[Any, ...]:
    import torch

    images, labels = torch.utils.data.default_collate(rows)
    share = random.betavariate(0.2, 0.2)
    fields = images, torch.nn.functional.one_hot(labels, CLASSES).float()
    return tuple(
        values.mul_(share).add_(others, alpha=1 - share) for values in fields for others in [values.roll(1, 0)]
    )
