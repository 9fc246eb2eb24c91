"""`TFDSDataset` against TFDS itself, which writes the folders and says what their rows are."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jax_dataloader as jdl
from jax_dataloader.cli import main
from tools.shard_server import ShardServer
from tools.tfds_writer import F, tfds, write, write_rlds

FEATURES = {
    "id": np.int32,
    "image": F.Image(shape=(None, None, 3)),
    "image/filename": F.Text(),
    "label": F.ClassLabel(names=["cat", "dog", "élan"]),
    "objects": F.Sequence({"bbox": F.BBoxFeature(), "crowd": np.bool_}),
    "matrix": F.Tensor(shape=(None, 2), dtype=np.float64),
    "hash": np.uint64,
    "packed": F.Tensor(shape=(2, 2), dtype=np.float16, encoding="bytes"),
    "any": F.Tensor(shape=(None, None), dtype=np.uint8, encoding="zlib"),
    "depth": F.Image(shape=(2, 3, 1), dtype=np.float32),
    "lines": F.Sequence(F.Sequence(np.int16)),
    "grid": F.Sequence(F.Sequence(np.int16, length=2), length=3),
    "words": F.Translation(["de", "en"]),
    "sound": F.Audio(),
    "clip": F.Video(shape=(None, 2, 2, 3)),
}
LENGTHS = [5, 1, 9, 7, 3, 8, 2, 6]


def example(n):
    return {
        "id": n,
        "image": np.full((10 + n % 3, 20, 3), n, np.uint8),
        "image/filename": f"é{n}.png",
        "label": n % 3,
        "objects": [{"bbox": F.BBox(0.0, 0.25, 0.5, 1.0), "crowd": bool(k)} for k in range(n % 3)],
        "matrix": np.full((n % 4, 2), n / 4),
        "hash": np.uint64(2**64 - 1 - n),
        "packed": np.full((2, 2), n / 2, np.float16),
        "any": np.full((1 + n % 2, 3), n, np.uint8),
        "depth": np.full((2, 3, 1), n / 7, np.float32),
        "lines": [[n] * k for k in range(n % 4)],
        "grid": [[n, k] for k in range(3)],
        "words": {"de": f"Zahl {n}", "en": f"number {n}"},
        "sound": np.arange(n),
        "clip": [np.full((2, 2, 3), k, np.uint8) for k in range(1 + n % 2)],
    }


@pytest.fixture(scope="module", params=["tfrecord", "array_record"])
def folder(request, tmp_path_factory):
    splits = {"train": [example(n) for n in range(37)], "test": [example(n) for n in range(37, 47)]}
    return write(tmp_path_factory.mktemp("tfds"), "every", FEATURES, splits, request.param)


@pytest.fixture(scope="module", params=["tfrecord", "array_record"])
def robot(request, tmp_path_factory):
    return write_rlds(tmp_path_factory.mktemp("rlds"), LENGTHS, request.param, shards=4)


def pixels(file):
    return np.asarray(Image.open(io.BytesIO(file)))


def test_rows_are_what_was_written(folder):
    source = jdl.TFDSDataset(folder, "all")
    assert source.classes == ["cat", "dog", "élan"] and len(source) == 47
    for n, row in enumerate(source):
        expected = example(n)
        assert row.keys() == expected.keys()
        for name in "id", "label", "matrix", "hash", "packed", "any", "depth", "grid", "sound":
            np.testing.assert_array_equal(row[name], expected[name])
            assert row[name].dtype == F.FeaturesDict(FEATURES)[name].np_dtype
        assert (row["image/filename"], row["words"]) == (expected["image/filename"], expected["words"])
        assert np.array_equal(pixels(row["image"]), expected["image"])
        assert np.array_equal(list(map(pixels, row["clip"])), expected["clip"])
        assert [line.tolist() for line in row["lines"]] == expected["lines"]
        assert row["objects"]["bbox"].shape == (n % 3, 4) and row["objects"]["crowd"].dtype == bool
        assert (row["objects"]["bbox"] == [0, 0.25, 0.5, 1]).all()


def test_joined_folders_give_each_class_one_id(folder, tmp_path):
    rows = {"train": [{"label": label} for label in (0, 1, -1)]}
    other = write(tmp_path, "other", {"label": F.ClassLabel(names=["bird", "cat"])}, rows, shards=1)
    first, second = jdl.TFDSDataset(folder, "train[:3]").select("label"), jdl.TFDSDataset(other, "train")
    joined = jdl.ConcatDataset([first, second])
    assert joined[:]["label"].tolist() == [0, 1, 2, 3, 0, -1] and second[:]["label"].tolist() == [0, 1, -1]
    assert jdl.ConcatDataset([second, joined])[3:]["label"].tolist() == [1, 2, 3, 0, 1, -1]


def test_a_sequence_of_a_fixed_length_whose_items_have_any(tmp_path):
    features = {"two": F.Sequence(F.Tensor(shape=(None,), dtype=np.int32), length=2)}
    written = {"two": np.arange(6, dtype=np.int32).reshape(2, 3)}
    row = jdl.TFDSDataset(write(tmp_path, "pair", features, {"train": [written]}, shards=1), "train")[0]
    np.testing.assert_equal(row, written)


def test_a_mask_with_labels_is_an_image(tmp_path):
    features, mask = {"mask": F.LabeledImage(labels=["sky", "road"])}, np.eye(2, dtype=np.uint8)
    folder = write(tmp_path, "masks", features, {"train": [{"mask": mask[..., None]}]}, shards=1)
    assert np.array_equal(pixels(jdl.TFDSDataset(folder, "train")[0]["mask"]), mask)


def test_optional_tensors(tmp_path):
    features = {
        "one": F.Tensor(shape=(), dtype=np.int64, optional=True),
        "any": F.Tensor(shape=(2, 3), dtype=np.uint8, optional=True),
    }
    written = [{"one": one, "any": np.ones((2, 3), np.uint8)} for one in [5, None]]
    source = jdl.TFDSDataset(write(tmp_path, "optional", features, {"train": written}, shards=1), "train")
    np.testing.assert_equal(list(source), written)


def test_boxes_are_never_taken_for_pixels(folder, tmp_path):
    decode = jdl.decode_images(8, box_field="objects/bbox")
    boxed = jdl.TFDSDataset(folder, "train").select("image", "objects/bbox")
    assert boxed.map(decode)[1]["objects"]["bbox"].tolist() == [[2, 0, 8, 4]]
    rewrite((copy := shutil.copytree(folder, tmp_path / "copy")) / "features.json", "REL_YXYX", "XYWH")
    with pytest.raises(jdl.ConfigurationError, match="box_format"):
        jdl.TFDSDataset(copy, "train").select("image", "objects/bbox").map(decode)


@pytest.mark.parametrize(
    "split",
    ["test", "train[:50%]", "train[33.3%:-10%]", "train[-5:]", "train[3:20]", "test + train[:2]", "train[1shard]"]
    + ["train[:2shard]", "train[-1shard:]", "train[:30]+train[20:]", "train[25:75%]", "test[5%:25%]", "all"],
)
def test_splits_have_the_rows_of_tfds(folder, split):
    expected = []
    for part in tfds.builder_from_directory(folder).info.splits[split].file_instructions:
        kind = (
            jdl.ArrayRecordDataset if "array_record" in part.filename else lambda path: jdl.TFRecordDataset(path, False)
        )
        ids = [int(jdl.shards.examples.parse_example(record)["id"][0]) for record in kind(part.filename)]
        expected += ids[part.skip :][: None if part.take < 0 else part.take]
    source = jdl.TFDSDataset(folder, split, block_size=2000).select("id")
    assert source[:]["id"].tolist() == expected
    batches = jdl.DataLoader(source, batch_size=4, shuffle=True)
    assert sorted(n for batch in batches for n in batch["id"].tolist()) == sorted(expected)


def test_it_keeps_the_promises_of_a_source(folder):
    jdl.test_source(jdl.TFDSDataset(folder, "train[2:]").select("id", "depth", "words/en"))


def test_steps_keep_the_promises_of_a_source(robot):
    jdl.test_source(jdl.TFDSDataset(robot, "train").steps().windows({"action": [0, 1]}), in_process=True)


def test_action_chunks_stay_in_their_episode(robot):
    steps = jdl.TFDSDataset(robot, "train").steps("steps").select("observation", "action")
    chunks = steps.windows({"action": range(4)}, edges="clamp").map(jdl.decode_images(8, field="observation/image"))
    loader, seen = jdl.DataLoader(chunks, batch_size=8, shuffle=True, num_workers=2), []
    for batch in map(jax.device_get, loader):
        episode, step = batch["observation"]["state"].astype(int).T
        wanted, last = step[:, None] + np.arange(4), np.array(LENGTHS)[episode, None] - 1
        assert (batch["action"][..., 0] == np.minimum(wanted, last)).all()
        assert (batch["action"][..., 1] == -episode[:, None]).all() and (
            batch["action_is_pad"] == (wanted > last)
        ).all()
        assert (batch["observation"]["image"][:, 0, 0, :2] == batch["observation"]["state"]).all()
        seen += zip(episode.tolist(), step.tolist(), strict=True)
    assert sorted(seen) == [(e, t) for e, length in enumerate(LENGTHS) for t in range(length)]


def test_windows_keep_the_blocks_of_the_shards_and_resume(robot):
    def loader():
        steps = jdl.TFDSDataset(robot, "train").steps().select("action")
        return jdl.DataLoader(steps.windows({"action": [0, 1]}), batch_size=4, shuffle=True)

    first, second = loader(), loader()
    assert first.dataset.row_blocks().bounds.tolist() == [0, 4, 18, 27, 33]
    next(first)
    second.set_state(first.get_state())
    np.testing.assert_equal([next(second) for _ in range(5)], [next(first) for _ in range(5)])


def test_a_store_is_asked_only_for_the_shards_of_a_slice(robot, tmp_path):
    with ShardServer(robot) as server:
        source = jdl.TFDSDataset(server.url, "train[:1shard]", cache_dir=tmp_path)
        assert source.steps()[:]["observation"]["state"][:, 0].tolist() == [0] * 5 + [1]
        assert {request.path[-14:] for request in server.requests if "-of-" in request.path} == {"00000-of-00004"}


def rewrite(path, old, new):
    path.write_text(json.dumps(json.loads(path.read_text())).replace(old, new, 1))


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda folder: next(folder.glob("*-00001-of-*")).unlink(), "00001-of-00004"),
        (lambda folder: (folder / "features.json").unlink(), "Give the folder of one version"),
        (lambda folder: (folder / "features.json").write_text('{"type": "x"}'), "old form"),
        (lambda folder: (folder / "dataset_info.json").write_text("{"), "dataset_info.json"),
        (lambda folder: rewrite(folder / "dataset_info.json", '["2"', '["3"'), "00000-of-00004 has 2 records.* says 3"),
        (lambda folder: rewrite(folder / "dataset_info.json", '"fileFormat": "', '"fileFormat": "x'), "file_format="),
        (lambda folder: rewrite(folder / "features.json", '"text"', '"mesh"'), "file_path' is of the unknown kind"),
        (lambda folder: rewrite(folder / "features.json", '["2"]', '["3"]'), "00000-of-00004.*does not fit"),
    ],
)
def test_a_folder_that_disagrees_with_itself_is_refused(robot, tmp_path, spoil, message):
    spoil(copy := shutil.copytree(robot, tmp_path / "copy"))
    with pytest.raises(jdl.DataLoaderError, match=message):
        jdl.TFDSDataset(copy, "train")[0]


@pytest.mark.parametrize("split", ["dev", "train[:9]", "train[:200%]", "train[3]", "train[2:2]", "train[1.5:]", ""])
def test_a_bad_split_is_refused(robot, split):
    with pytest.raises(jdl.ConfigurationError, match="has no split"):
        jdl.TFDSDataset(robot, split)


def test_inspect_knows_the_folder(folder, capsys):
    main(["inspect", str(folder), "--split", "train"])
    report = capsys.readouterr().out
    assert "jdl.TFDSDataset(" in report and "'test': 10" in report and "Rows: 37" in report


def test_tensorflow_is_not_imported():
    program = "import sys, jax_dataloader as jdl; jdl.TFDSDataset(sys.argv[1], 'train')[0]; print(*sys.modules)"
    sample = Path(__file__).parent / "samples/tfds/robot/1.0.0"
    assert "tensorflow" not in subprocess.check_output([sys.executable, "-c", program, sample], text=True).split()
