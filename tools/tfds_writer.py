"""Small folders written by TFDS itself, for tests, examples and races. Nothing here reaches the network."""

import os
from pathlib import Path
from typing import Any

import numpy as np

os.environ["NO_GCE_CHECK"] = "true"

import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True
tfds.disable_progress_bar()
F = tfds.features

__all__ = ["F", "tfds", "write", "write_rlds"]


def write(
    root: Path | str, name: str, features: Any, splits: Any, file_format: str = "tfrecord", shards: int = 3
) -> Path:
    "Prepare a dataset of `splits`, each a list of examples, and return its folder."

    class Written(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[misc, call-arg]
        VERSION = tfds.core.Version("1.0.0")
        url_infos = None  # Nothing is downloaded, so there are no checksums to look for

        def _info(self) -> Any:
            return tfds.core.DatasetInfo(builder=self, features=F.FeaturesDict(features), disable_shuffling=True)

        def _split_generators(self, manager: Any) -> Any:
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows: Any) -> Any:
            return enumerate(rows)

    Written.name, Written.pkg_dir_path = name, Path(root)
    builder = Written(data_dir=root, file_format=file_format)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    )
    return Path(builder.data_dir)


def write_rlds(root: Path | str, lengths: list[int], file_format: str = "tfrecord", shards: int = 3) -> Path:
    "Episodes of `lengths` steps. Step `t` of episode `e` has the state `(e, t)` and the colour `(e, t, 0)`."
    observation = {"image": F.Image(shape=(8, 8, 3)), "state": F.Tensor(shape=(2,), dtype=np.float32)}
    step = {
        "observation": observation,
        "action": F.Tensor(shape=(2,), dtype=np.float64),
        "language_instruction": F.Text(),
        "is_last": np.bool_,
    }
    episodes = [
        {
            "steps": [
                {
                    "observation": {
                        "image": np.full((8, 8, 3), (e, t, 0), np.uint8),
                        "state": np.array([e, t], np.float32),
                    },
                    "action": np.array([t, -e], np.float64),
                    "language_instruction": f"task {e}",
                    "is_last": t == length - 1,
                }
                for t in range(length)
            ],
            "episode_metadata": {"file_path": f"episode_{e}"},
        }
        for e, length in enumerate(lengths)
    ]
    features = {"steps": F.Dataset(step), "episode_metadata": {"file_path": F.Text()}}
    return write(root, "robot", features, {"train": episodes}, file_format, shards)
