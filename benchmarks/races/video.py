"""Robot episodes: frames from two cameras, and opening a large LeRobot folder."""

import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import Bound, Figure, Race, Ratio, data_folder, median_seconds
from benchmarks.races._photos import LARGE, cut_photos, files_of

EPISODES, LENGTH, FPS, SIDE, BATCH, WORKERS, CHUNK = 4, 48, 30, 224, 16, 2, 16
ROWS, CAMERAS = EPISODES * LENGTH, ["observation.images.top", "observation.images.wrist"]
CACHED, LEROBOT, ALONE = "jax_dataloader, cached", "LeRobot's way in torch", "seeking and decoding alone"


def folder(name: str = "two_cameras") -> Path:
    return data_folder("video") / name


def write_once(name: str, *arguments: Any, **options: Any) -> None:
    from tools.lerobot_writer import write_lerobot

    if not folder(name).exists():
        shutil.rmtree(partial := folder("partial"), ignore_errors=True)
        write_lerobot(partial, *arguments, **options).rename(folder(name))


def write_two_cameras() -> None:
    from PIL import Image

    from tools.lerobot_writer import AV1

    def film(camera: int, rows: Any) -> Any:
        cut_photos(LARGE)
        photo = np.asarray(Image.open(files_of(LARGE)[4 * camera][0]))
        return np.stack([photo[2 * row : 2 * row + 480, 4 * row : 4 * row + 640] for row in rows])

    write_once("two_cameras", [LENGTH] * EPISODES, fps=FPS, film=film, options=AV1, joined=EPISODES)


cameras = Race(
    "two_cameras",
    title="Two cameras of a LeRobot folder",
    job="Robot episodes with two cameras",
    method="""192 shuffled rows of a version 3 folder. Each has two frames from each of two cameras, resized to 224, and
    16 actions. The videos pan over photos, in 640 x 480 AV1 with a key frame every second frame, as is usual.
    There are 2 workers. The peer does what LeRobot's PyAV backend does, in persistent torch workers: it opens the
    video, seeks, makes floats of whole frames, and resizes them. LeRobot itself is not raced, because its default
    decoder, torchcodec, does not load beside the CPU build of torch. The limit seeks and decodes the same frames in two
    threads with open decoders, and converts none. The median of three epochs after a first. The peer runs one.""",
    figures=[Figure("speed", "rows/s", better="higher")],
    targets=[Ratio(2.5, over=LEROBOT), Ratio(0.7, over=ALONE), Ratio(20, over=LEROBOT, of=CACHED)],
    prepare=write_two_cameras,
)


def rows_per_second(epoch: Callable[[], Iterable[int]], repeat: int = 3) -> float:
    def run() -> None:
        assert sum(epoch()) == ROWS

    return ROWS / median_seconds(run, repeat=repeat)


def ours(**options: Any) -> float:
    import jax_dataloader as jdl

    offsets = dict.fromkeys(CAMERAS, range(-1, 1)) | {"action": range(CHUNK)}
    rows = jdl.LeRobotDataset(folder()).select(*offsets).windows(offsets, edges="clamp")
    rows = rows.map(jdl.decode_images(SIDE, field=CAMERAS, **options))
    with jdl.DataLoader(rows, batch_size=BATCH, shuffle=True, num_workers=WORKERS) as loader:
        return rows_per_second(lambda: (len(batch["action"]) for batch in loader))


cameras.ours()(ours)
cameras.ours(CACHED)(lambda: ours(cache="disk"))


def frames_of(container: Any, row: int) -> list[Any]:
    """The frame before `row`, or its own again at the start of an episode, and then its own."""
    stream, first, found = container.streams.video[0], row - bool(row % LENGTH), {}
    container.seek(round(first / FPS / stream.time_base), stream=stream)
    for frame in container.decode(stream):
        found[number := round(frame.time * FPS)] = frame
        if number == row:
            break
    return [found[first], found[row]]


def video_of(camera: str) -> str:
    return str(folder() / "videos" / camera / "chunk-000" / "file-000.mp4")


@cameras.peer(LEROBOT)
def as_lerobot_does() -> float:
    import av
    import pyarrow.parquet as pq
    import torch

    actions = torch.tensor(pq.read_table(folder() / "data")["action"].to_pylist())

    class Rows:
        def __len__(self) -> int:
            return ROWS

        def __getitem__(self, row: int) -> dict[str, Any]:
            item = {"action": actions[torch.arange(row, row + CHUNK).clamp(max=row // LENGTH * LENGTH + LENGTH - 1)]}
            for camera in CAMERAS:
                with av.open(video_of(camera)) as container:
                    frames = [torch.from_numpy(each.to_ndarray(format="rgb24")) for each in frames_of(container, row)]
                whole = torch.stack([frame.permute(2, 0, 1).contiguous() for frame in frames]).float() / 255
                item[camera] = torch.nn.functional.interpolate(whole, SIDE, mode="bilinear", antialias=True)
            return item

    loader = torch.utils.data.DataLoader(Rows(), BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True)
    return rows_per_second(lambda: (len(batch["action"]) for batch in loader), repeat=1)


@cameras.limit(ALONE)
def decoding_alone() -> float:
    from concurrent.futures import ThreadPoolExecutor

    import av

    opened = [[av.open(video_of(camera)) for camera in CAMERAS] for _ in range(WORKERS)]
    for container in sum(opened, []):
        container.streams.video[0].codec_context.thread_count = 1

    def decode(containers: list[Any], rows: Any) -> int:
        for container in containers:
            for row in rows.tolist():
                frames_of(container, row)
        return len(rows)

    rng = np.random.default_rng(0)
    with ThreadPoolExecutor(WORKERS) as pool:
        return rows_per_second(lambda: pool.map(decode, opened, np.split(rng.permutation(ROWS), WORKERS)))


def write_many_episodes() -> None:
    for version in ["v2.1", "v3.0"]:
        write_once(version, [1000] * 1000, version, film=lambda camera, rows: None, joined=500)


opening = Race(
    "lerobot_open",
    title="Opening a large LeRobot folder",
    method="""1,000 episodes and a million frames with two cameras, from the call to the first row, with an empty cache.
    Version 2.1 has a Parquet file for each episode. The video files are not there, so none can be touched.""",
    figures=[Figure("version 2.1", "s"), Figure("version 3", "s")],
    targets=[Bound(2), Bound(2, figure="version 3")],
    prepare=write_many_episodes,
)


def seconds_to_open(version: str) -> float:
    import jax_dataloader as jdl

    start = time.perf_counter()
    robot = jdl.LeRobotDataset(folder(version))
    assert len(robot) == 1_000_000 and robot[0]["task"]
    return time.perf_counter() - start


opening.ours()(lambda: {"version 2.1": seconds_to_open("v2.1"), "version 3": seconds_to_open("v3.0")})
