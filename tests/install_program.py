"""Reads one file of each kind, in an environment that has the package and at most the extra named as an argument.

What needs another extra must fail with the command that installs it. The second argument is the URL of this folder.
"""

import importlib.metadata
import importlib.resources
import importlib.util
import sys
from pathlib import Path

import jax
import numpy as np

import jax_dataloader as jdl
from jax_dataloader.images.painting import decoder_name


def first(source, **options):
    return next(jdl.DataLoader(source, batch_size=2, **options))


def without_extras():
    assert Path(jdl.__file__).is_relative_to(sys.prefix), jdl.__file__
    for optional in ["pandas", "torch", "tensorflow", "grain", "transformers", "nbdev", "pytest", "beartype"]:
        assert importlib.util.find_spec(optional) is None, optional
    assert importlib.resources.files(jdl).joinpath("py.typed").is_file()
    files = importlib.metadata.files("jax-dataloader")
    assert {file.parts[0] for file in files if file.suffix == ".py"} == {"jax_dataloader"}

    assert first(np.arange(10), num_workers=1, worker_type="process").tolist() == [0, 1]
    [(features, labels)] = jdl.CSVLoader("table.csv", "kind", shuffle=False)
    assert features.tolist() == [[1, 2.5], [3, 4.5]] and labels.tolist() == [0, 1]
    for name in ["table.csv", "table.jsonl", "table.parquet"]:
        assert first(jdl.TableDataset(name))["kind"].tolist() == [0, 1]
    jdl.CSVLoader("table.csv", "kind").show_batch()
    assert first(jdl.ParquetDataset("table.parquet"))["a"].tolist() == [1, 3]
    images = first(jdl.ImageFolder("photos").map(jdl.decode_images(8, resize="random")))["image"]
    assert np.allclose(images.mean(axis=(1, 2)), [[0, 0, 255], [255, 0, 0]], atol=5)
    assert first(jdl.TarDataset("shard.tar"))["cls"].tolist() == [0, 1]
    assert first(jdl.TokenDataset("tokens.npy", 2)).targets.tolist() == [[1, 2], [3, 4]]


def chats():
    batch = first(jdl.ChatDataset("chats.jsonl", "tokenizer", 4))
    assert batch.targets[batch.targets_segmentation > 0].tolist() == [2, 0]


def hugging_face():
    config = jdl.HFHubDataConfig(
        hf_path="json", hf_data_files="table.jsonl", data_column="kind", tokenizer_path="tokenizer",
        global_batch_size=2, max_target_length=2,
    )  # fmt: skip
    assert next(jdl.create_data_iterator(config, jax.make_mesh((1,), ("data",)))).targets.tolist() == [[1, 0], [2, 0]]


def tfrecords():
    assert len(first(jdl.TFRecordDataset("a.tfrecord").select("label"))["label"]) == 2


def array_records():
    assert isinstance(jdl.ArrayRecordDataset("a.arecord")[0], bytes)


def remote():
    assert first(jdl.TarDataset(f"{url}/shard.tar"))["cls"].tolist() == [0, 1]


def sound():
    assert first(jdl.AudioFolder("clips").map(jdl.decode_audio(16_000)))["audio"].shape == (2, 1600)


def tfds():
    assert len(first(jdl.TFDSDataset("shapes/1.0.0", "train").select("label"))["label"]) == 2


def videos():
    assert first(jdl.VideoFolder("videos", 3).map(jdl.decode_images(8, field="video")))["video"].shape == (
        2,
        3,
        8,
        8,
        3,
    )


def weather():
    for name in ["weather.zarr", "weather.nc"]:
        assert first(jdl.XarrayDataset(name))["heat"].tolist() == [280, 281]


def pictures():
    jdl.ImageLoader("photos", image_size=(8, 8)).show_batch(path="batch.png")
    assert Path("batch.png").stat().st_size


NEEDS = {chats: "hf", hugging_face: "hf", tfrecords: "records", array_records: "records"}
NEEDS |= {remote: "cloud", sound: "audio", pictures: "plot", tfds: "records", videos: "video", weather: "xarray"}

if __name__ == "__main__":
    extra, url = sys.argv[1:]
    if not extra:
        without_extras()
    for job, needed in NEEDS.items():
        if needed == extra:
            job()
        elif not extra:
            try:
                job()
            except ImportError as error:
                assert f'pip install ".[{needed}]"' in str(error), error
            else:
                raise AssertionError(f"{job.__name__} does not need the extra {needed}")
    print(decoder_name(), importlib.metadata.version("jax-dataloader"))
