"""Sample videos, written by the ffmpeg program, and folders in LeRobot's layouts. For tests and benchmarks."""

import io
import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

H264 = "-c:v libx264 -pix_fmt yuv420p -crf 12"
AV1 = "-c:v libsvtav1 -pix_fmt yuv420p -g 2 -crf 30 -preset 12"  # LeRobot's usual settings, at the fastest preset
CAMERAS = ["observation.images.top", "observation.images.wrist"]
PATHS = {
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def numbered(numbers: Any) -> Any:
    """Frames of 64 x 96 whose 12 upright stripes are the bits of each of `numbers`."""
    bits = np.asarray(numbers)[:, None] >> np.arange(12) & 1
    return np.broadcast_to((bits * 255).astype(np.uint8).repeat(8, 1)[:, None, :, None], (len(bits), 64, 96, 3))


def numbers_in(pixels: Any) -> Any:
    """The numbers that `numbered` wrote, from frames of any size with any leading axes."""
    pixels = np.asarray(pixels)
    middles = ((np.arange(12) + 0.5) * pixels.shape[-2] / 12).astype(int)
    return (pixels[..., pixels.shape[-3] // 2, :, 0][..., middles] > 127) @ (1 << np.arange(12))


def write_video(path: Any, frames: Any, fps: int = 10, options: str = H264) -> Any:
    """Encode uint8 RGB `frames` with ffmpeg's output `options`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    source = f"-f rawvideo -pix_fmt rgb24 -s {frames.shape[2]}x{frames.shape[1]} -r {fps} -i -"
    command = ["ffmpeg", "-v", "error", "-y", *source.split(), *options.split(), path]
    done = subprocess.run(command, input=frames.tobytes(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return path


def _stats(values: Any) -> dict[str, Any]:
    found = {name: getattr(values, name)(axis=0).tolist() for name in ("min", "max", "mean", "std")}
    return found | {"count": [len(values)]}


def _png(pixels: Any) -> dict[str, Any]:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def write_lerobot(
    root: Path,
    lengths: Sequence[int],
    version: str = "v3.0",
    *,
    fps: int = 10,
    cameras: Sequence[str] = CAMERAS,
    kind: str = "video",
    film: Callable[[int, Any], Any] | None = None,
    columns: dict[str, Any] | None = None,
    options: str = H264,
    joined: int = 2,
) -> Path:
    """A folder with episodes of `lengths`. Version 3 has `joined` of them in a data file, and one more in a video.

    `film(camera, rows)` gives the pictures of those rows, or None for no video. By default they are numbered with the
    row, plus 2,048 for the second camera. `columns` are arrays with a row for each frame.
    """
    root, bounds, is_old = Path(root), np.cumsum([0, *lengths]), version == "v2.1"
    film = film or (lambda camera, rows: numbered(rows + 2048 * camera))
    index, episode = np.arange(bounds[-1]), np.repeat(np.arange(len(lengths)), lengths)
    columns = columns or {"observation.state": index[:, None] * [1.0, 2.0], "action": index[:, None] * [1.0, -1.0]}
    columns = {name: values.astype(np.float32) for name, values in columns.items()}
    counters = {
        "timestamp": ((index - bounds[episode]) / fps).astype(np.float32),
        "frame_index": index - bounds[episode],
    }
    counters |= {"episode_index": episode, "index": index, "task_index": episode % 2}
    features = {name: {"dtype": kind, "shape": [64, 96, 3], "names": None} for name in cameras}
    features |= {name: {"dtype": "float32", "shape": [values.shape[1]]} for name, values in columns.items()}
    features |= {name: {"dtype": values.dtype.name, "shape": [1]} for name, values in counters.items()}
    arrays = {name: pa.FixedSizeListArray.from_arrays(each.ravel(), each.shape[1]) for name, each in columns.items()}
    if kind == "image":
        arrays |= {name: pa.array(map(_png, film(number, index))) for number, name in enumerate(cameras)}
    table, tasks = pa.table(arrays | counters), ["Push the block", "Pull it back"]
    records: list[dict[str, Any]] = [
        {"episode_index": number, "tasks": [tasks[number % 2]], "length": int(length)}
        for number, length in enumerate(lengths)
    ]

    def files(template: str, part: str, count: int, camera: str = "") -> Iterator[tuple[Path, Any]]:
        "Each file's path and rows. The records learn where their episodes are."
        count = 1 if is_old else count
        for number, first in enumerate(range(0, len(lengths), count)):
            place = {"chunk_index": number // 2, "file_index": number % 2}
            for each in [] if is_old else range(first, min(first + count, len(lengths))):
                ends = {"dataset_from_index": int(bounds[each]), "dataset_to_index": int(bounds[each + 1])}
                records[each] |= {f"{part}/{key}": value for key, value in place.items()} | ends
                for name, row in [("from", bounds[each]), ("to", bounds[each + 1])] if camera else []:
                    records[each][f"{part}/{name}_timestamp"] = float(row - bounds[first]) / fps
            path = root / template.format(video_key=camera, episode_index=first, episode_chunk=first // 2, **place)
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path, index[bounds[first] : bounds[min(first + count, len(lengths))]]

    data_path, video_path = PATHS[version]
    for path, rows in files(data_path, "data", joined):
        pq.write_table(table.slice(rows[0], len(rows)), path)
    for number, camera in enumerate(cameras if kind == "video" else []):
        for path, rows in files(video_path, f"videos/{camera}", joined + 1, camera):
            if (frames := film(number, rows)) is not None:
                write_video(path, frames, fps, options)

    (meta := root / "meta").mkdir()
    info = {"codebase_version": version, "fps": fps, "total_episodes": len(lengths), "total_frames": len(index)}
    info |= {"chunks_size": 2, "data_path": data_path, "video_path": video_path, "features": features}
    (meta / "info.json").write_text(json.dumps(info))
    if is_old:
        stats: list[dict[str, Any]] = [
            {
                "episode_index": n,
                "stats": {name: _stats(each[bounds[n] : bounds[n + 1]]) for name, each in columns.items()},
            }
            for n in range(len(lengths))
        ]
        named: list[dict[str, Any]] = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
        for name, lines in [("episodes", records), ("tasks", named), ("episodes_stats", stats)]:
            (meta / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    else:
        (meta / "episodes" / "chunk-000").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(records), meta / "episodes" / "chunk-000" / "file-000.parquet")
        pd.DataFrame({"task_index": [0, 1]}, index=tasks).to_parquet(meta / "tasks.parquet")
        (meta / "stats.json").write_text(json.dumps({name: _stats(values) for name, values in columns.items()}))
    return root
