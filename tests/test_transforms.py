"""Whole transforms: masks and boxes through every move, several devices, pinned memory, labels and large batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_dataloader as jdl
from jax_dataloader import Transform


@pytest.fixture(scope="module")
def key():
    return jax.random.key(0)


@pytest.fixture(scope="module")
def scene():
    """Pictures and masks that each have their first box drawn in. The second box is padding."""
    rng = np.random.default_rng(0)
    corners = rng.integers([14, 10], [28, 18], (48, 2))
    boxes = np.concatenate([corners, corners + rng.integers(8, 16, (48, 2))], axis=1)
    drawn = np.zeros((48, 44, 60, 3), np.uint8)
    for image, (left, top, right, bottom) in zip(drawn, boxes, strict=True):
        image[top:bottom, left:right] = 120
    return drawn, np.int16(drawn[..., 0] > 0) * 7, np.stack([boxes, 0 * boxes], axis=1)


def by_rows(**options):
    return NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), PartitionSpec("data"), **options)


def around(inside):
    return np.ravel([np.flatnonzero(inside.any(axis=axis))[[0, -1]] + [0, 1] for axis in (0, 1)], "F")


@pytest.mark.parametrize(
    ("step", "tolerance"),
    [
        (jdl.center_crop((31, 25)), 0),
        (jdl.random_crop((40, 50), padding=4).add(jdl.random_flip()), 0),
        (jdl.resize((33, 80)), 1),
        (jdl.random_resized_crop((0.5, 0.9)), 1),
        (jdl.random_rotation((-40, 40)), 1.5),
        (jdl.rand_augment(1, 8), 1.5),
        (jdl.one_of(jdl.random_flip(1.0), jdl.random_rotation((10, 30)), Transform()), 1.5),
    ],
    ids=str,
)
def test_masks_and_boxes_stay_on_what_was_drawn(scene, key, step, tolerance):
    images, masks, moved = map(np.asarray, Transform(mask_field=1, box_field=2).add(step)(scene, key))
    assert masks.dtype == np.int16 and np.unique(masks).tolist() == [0, 7] and not moved[:, 1].any()
    assert not np.array_equal(moved, scene[2])
    for image, mask, (box, _) in zip(images[..., 0], masks, moved, strict=True):
        bright = image > image.max() / 2
        if bright.any():  # Equalising can turn a picture of two levels black
            assert np.abs(around(bright) - box).max() <= tolerance and (bright != (mask == 7)).mean() <= tolerance / 100
        assert np.abs(around(mask) - box).max() <= tolerance


def test_one_mask_is_filled_and_no_colour_step_touches_it(scene, key):
    steps = jdl.random_rotation((45, 45)), jdl.cutout(9), jdl.normalize(0, 2)
    image, mask = Transform(mask_field=1, mask_fill=255).chain(*steps)((scene[0][0], scene[1][0]), key)
    assert mask.shape == (44, 60) and np.unique(mask).tolist() == [0, 7, 255] and image.max() == 60


def test_fields_are_positions_in_a_tuple(scene, key):
    pair = Transform(field=[0, -1]).add(jdl.random_flip())((scene[0], None, scene[0]), key)
    assert np.array_equal(pair[0], pair[2]) and not np.array_equal(pair[0], scene[0])
    with pytest.raises(jdl.ConfigurationError, match="mask_field=1"):
        Transform(field=[0, 1]).add(jdl.resize(8))(scene)


def test_each_view_has_its_own_draw_and_mask(scene, key):
    views = {"image": (scene[0],) * 2, "mask": (scene[0][..., 0],) * 2}
    views = Transform(field="image", mask_field="mask").add(jdl.random_flip()).add(jdl.cast(float))(views, key)
    assert np.array_equal(np.array(views["image"])[..., 0], views["mask"]) and not np.array_equal(*views["image"])


def test_several_devices_agree_with_one(scene, key):
    """There every operation runs and each row keeps one result, as on an accelerator."""
    recipe = Transform(mask_field=1, box_field=2).add(jdl.one_of(jdl.rand_augment(), jdl.random_flip()))
    split = recipe.add(jdl.random_erasing())(jax.device_put(scene, by_rows()), key)
    for found, expected, tolerance in zip(split, recipe(scene, key), [1, 0, 1e-3], strict=True):
        assert found.sharding.spec[0] == "data"
        assert np.abs(np.asarray(found, float) - np.asarray(expected)).max() <= tolerance


def test_pinned_host_memory(scene):
    dataset, pinned = (scene[0][:8], np.arange(8)), by_rows(memory_kind="pinned_host")
    steps = Transform().chain(jdl.random_flip(), lambda images: images + jnp.uint8(1), jdl.cutmix(1.0, 8))
    ((images, labels),) = jdl.DataLoaderJAX(dataset, 8, sharding=pinned, transform=steps)
    assert images.sharding == labels.sharding == pinned
    assert np.array_equal(images, next(iter(jdl.DataLoaderJAX(dataset, 8, transform=steps)))[0])


@pytest.mark.parametrize("step", [jdl.one_hot(7), jdl.mixup(1, 7), jdl.one_of(jdl.cutmix(1, 7), Transform())], ids=str)
def test_a_loader_checks_labels_before_they_reach_a_device(scene, step):
    loader = jdl.DataLoaderJAX((scene[0][:8], np.arange(8)), 8, sharding=by_rows(), transform=step)
    for use in [list, lambda loader: loader.scan(lambda carry, item: (carry, None), 0)]:
        with pytest.raises(jdl.ConfigurationError, match="label 7, but num_classes=7"):
            use(loader)


def test_every_image_step_refuses_channels_first(key):
    steps = [jdl.center_crop(2), jdl.random_crop(2), jdl.random_resized_crop((0.5, 1)), jdl.random_rotation((0, 1))]
    steps += [jdl.random_brightness((0, 1)), jdl.random_contrast((0, 1)), jdl.color_jitter(0.1), jdl.rand_augment()]
    steps += [jdl.random_grayscale(1), jdl.gaussian_blur((0, 1)), jdl.cutout(1), jdl.random_erasing()]
    for step in [*steps, jdl.cutmix(1, 2), jdl.one_of(jdl.random_flip(), Transform())]:
        with pytest.raises(jdl.ConfigurationError, match="channels first"):
            step((np.zeros((2, 3, 32, 32), np.uint8), np.arange(2)), key)


def test_a_batch_that_runs_in_groups_and_huge_pages_equals_its_rows_taken_alone(key):
    large = np.random.default_rng(0).integers(0, 256, (60, 224, 224, 3), np.uint8)
    steps = jdl.random_resized_crop((0.5, 1)).add(jdl.normalize(128, 64))
    whole = steps(large, key)
    assert steps(large[::-1], key).unsafe_buffer_pointer() != whole.unsafe_buffer_pointer()
    alone = jax.jit(jax.vmap(steps))(large[-3:], jax.random.split(key, 60)[-3:])
    assert np.allclose(whole[-3:], alone, atol=1.01 / 64)


def test_every_image_step_treats_a_clip_as_its_frames(key):
    clips, labels = np.random.default_rng(0).integers(256, size=(4, 2, 12, 14, 3), dtype=np.uint8), np.arange(4)
    steps = [jdl.resize(16), jdl.center_crop(13), jdl.random_crop(12, 2), jdl.random_resized_crop((0.5, 1))]
    steps += [jdl.random_flip(), jdl.random_rotation((-30, 30)), jdl.random_brightness((0.5, 1)), jdl.cutout(3)]
    steps += [jdl.random_contrast((0.5, 1)), jdl.color_jitter(0.2, 0.2, 0.2, 0.1), jdl.random_grayscale(0.5)]
    steps += [jdl.gaussian_blur((0, 1)), jdl.random_erasing(1), jdl.one_of(jdl.cutmix(1, 4), jdl.mixup(1, 4))]
    for recipe in [Transform().chain(*steps), jdl.rand_augment(2, 20)]:
        found, mixed = recipe((clips, labels), key)
        for time in range(2):
            frames, expected = recipe((clips[:, time], labels), key)
            assert np.abs(np.asarray(found[:, time], int) - frames).mean() < 0.1 and np.allclose(mixed, expected)


def test_masks_and_boxes_follow_a_clip_on_several_devices(scene, key):
    recipe = Transform(mask_field=[1, 3], box_field=2).add(jdl.random_crop(40)).add(jdl.random_flip())
    expected = recipe((*scene, scene[1]), key)
    found = recipe(jax.device_put((*(np.stack([each] * 2, 1) for each in scene), scene[1]), by_rows()), key)
    assert all((np.asarray(clips)[:, 1] == frames).all() for clips, frames in zip(found[:3], expected, strict=False))
    assert np.array_equal(found[3], expected[3]) and found[0].sharding.spec[0] == "data"


@pytest.mark.parametrize(
    "step",
    [jdl.random_flip(), jdl.resize(8), jdl.rand_augment(), jdl.cutmix(1, 8), jdl.one_of(jdl.center_crop(8))],
    ids=str,
)
def test_nothing_is_left_behind_unasked(scene, key, step):
    images, masks, boxes = scene
    labelled = {"image": images, "label": np.zeros(48, int)}
    for batch, field, named in [
        ((images, masks), None, "mask_field=1"),
        ((images, np.zeros(48, int), boxes), None, "box_field=2"),
        (labelled | {"scene": {"depth": masks[..., None] / 2}}, "image", "mask_field='scene/depth'"),
        (labelled | {"scene": {"bbox": boxes[:, 0]}}, "image", "box_field='scene/bbox'"),
    ]:
        with pytest.raises(jdl.ConfigurationError, match=named):
            Transform(field=field).add(step)(batch, key)


def test_ordinary_fields_are_not_taken_for_masks_or_boxes(scene, key):
    images, masks, _ = scene
    batch = {"image": images, "wrist": images, "action": np.zeros((48, 16, 4)), "attention_mask": np.ones((48, 7))}
    assert Transform(field="image").add(jdl.random_flip())(batch, key)["wrist"] is images
    assert jdl.random_flip()((images, np.eye(4)[np.arange(48) % 4]), key)[1].shape == (48, 4)
    assert jdl.cutout(4)((images, masks), key)[1] is masks
    assert Transform(other_fields=1).chain(jdl.random_flip())((images, masks), key)[1] is masks


def test_center_crop_rounds_as_torchvision_does():
    for side, first in [(299, 38), (297, 36), (256, 16)]:
        assert jdl.center_crop((224, 1))(np.arange(side)[:, None])[0, 0] == first
