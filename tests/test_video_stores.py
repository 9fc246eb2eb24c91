"""Videos in MinIO and behind a web server, both on 127.0.0.1 with dummy keys."""

# ruff: noqa: F401, F811  The fixtures are those of the other tests of stores
from pathlib import Path

import numpy as np
import pytest

import jax_dataloader as jdl
from jax_dataloader.storage.access import Storage
from jax_dataloader.video.frames import Frame, Video
from tests.test_object_stores import QUICK, bucket, folder, loopback_only, minio
from tools.lerobot_writer import CAMERAS, numbers_in, write_lerobot
from tools.shard_server import ShardServer


def test_videos_and_lerobot_folders(bucket, tmp_path):
    for version in ["v2.1", "v3.0"]:
        root = write_lerobot(tmp_path / version, [6, 9, 7], version)
        for path in filter(Path.is_file, root.rglob("*")):
            bucket.store.put(path.relative_to(tmp_path).as_posix(), path.read_bytes())
        robot = jdl.LeRobotDataset(f"s3://bucket/{version}/", storage_options=bucket.options)
        assert len(robot) == 22 and robot.stats["action"]["count"] == [22]
        assert robot.data_fingerprint() == jdl.LeRobotDataset(root).data_fingerprint()
        assert not [request for request in bucket.requests if f"{version}/videos" in request.path]
        rows = robot.select("index", CAMERAS[0]).map(jdl.decode_images(24, field=CAMERAS[0]))
        with jdl.DataLoader(rows, batch_size=11, shuffle=True, num_workers=2) as loader:
            assert [(numbers_in(batch[CAMERAS[0]]) == batch["index"]).all() for batch in loader] == [True, True]
    places = [root / "videos", "s3://bucket/v3.0/videos"]
    here, there = (jdl.VideoFolder(place, 4, storage_options=bucket.options) for place in places)
    step = jdl.decode_images(24, field="video")
    np.testing.assert_equal(here.map(step)[:], there.map(step)[:])


def test_a_long_video_is_fetched_in_part_and_a_network_failure_is_no_damage(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(120, 240, 320, 3), dtype=np.uint8)
    options = "-c:v libx264 -preset ultrafast -qp 5 -g 2 -pix_fmt yuv420p"
    root = write_lerobot(
        tmp_path / "robot", [30] * 4, cameras=["top"], film=lambda _, rows: noise[rows], options=options, joined=4
    )
    (video,) = root.rglob("*.mp4")
    with ShardServer(root) as server:
        remote = Video(f"{server.url}/{video.relative_to(root)}", Storage(QUICK))
        assert (Frame(remote, 4.0, 0.1).pixels() == jdl.LeRobotDataset(root)[40]["top"].pixels()).all()
        assert remote.storage.counters()["bytes_fetched"] < video.stat().st_size / 3
        server.fault = lambda method, path: 503
        with pytest.raises(jdl.StorageError, match="could not be read"):
            Frame(remote, 8.0, 0.1).pixels()
        server.fault = lambda method, path: None
        assert (Frame(remote, 8.0, 0.1).pixels() == jdl.LeRobotDataset(root)[80]["top"].pixels()).all()
