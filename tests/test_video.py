"""Videos written by the ffmpeg program, with each frame's number in its pixels, as folders and as LeRobot datasets."""

import gc
import json
import os
import shutil
import struct
import subprocess
import sys
from unittest import mock

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader.cli import main
from jax_dataloader.video import Frame, decoder
from tools.lerobot_writer import AV1, CAMERAS, H264, numbered, numbers_in, write_lerobot, write_video
from tools.shard_server import ShardServer

TOP, WRIST = CAMERAS
LENGTHS = [7, 12, 5, 9, 8]
B_FRAMES = f"{H264} -bf 3 -x264-params b-adapt=0:scenecut=0"
UNEVEN = r"-vf settb=1/1000,setpts=N*100+mod(N\,3)*30+gt(N\,20)*900 -vsync vfr -enc_time_base 1/1000"
ENCODINGS = {
    "b_frames.mp4": f"{B_FRAMES} -g 12",
    "one_key_frame.mp4": f"{B_FRAMES} -g 1000",
    "open_groups.mp4": f"{B_FRAMES}:open-gop=1 -g 10",
    "late_start.mp4": f"{B_FRAMES} -g 12 -output_ts_offset 7.3",
    "late_start.mkv": f"{B_FRAMES} -g 12 -output_ts_offset 7.3",
    "variable_rate.mp4": f"{B_FRAMES} -g 12 {UNEVEN}",
    "fragments.mp4": f"{B_FRAMES} -g 12 -movflags frag_keyframe+empty_moov",
    "b_frames.avi": f"{B_FRAMES} -g 12",
    "mpeg4.avi": "-c:v mpeg4 -q:v 2 -g 12",
    "mpeg4_b_frames.avi": "-c:v mpeg4 -q:v 2 -g 12 -bf 2",
    "av1.mp4": AV1,
    "hevc.mov": "-c:v libx265 -pix_fmt yuv420p10le -g 12 -preset ultrafast",
    "vp9.webm": "-c:v libvpx-vp9 -pix_fmt yuv420p -g 12 -deadline realtime",
    "vp9_10_bits.webm": "-c:v libvpx-vp9 -pix_fmt yuv420p10le -g 12 -deadline realtime",
}


def numbers_of(frames):
    return [int(numbers_in(frame.pixels())) for frame in frames]


def clip_of(path, frames, **options):
    return jdl.VideoFolder([path], frames, **options)[0]["video"]


def first_frame_by_ffmpeg(path):
    command = ["ffmpeg", "-v", "error", "-i", path, "-frames:v", "1", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.uint8)


@pytest.fixture(scope="module", params=["v2.1", "v3.0"])
def robot_folder(request, tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("robot"), LENGTHS, request.param)


@pytest.fixture
def own_copy(robot_folder, tmp_path):
    return shutil.copytree(robot_folder, tmp_path / "robot")


@pytest.mark.parametrize("name", ENCODINGS)
def test_the_right_frame_in_any_order(tmp_path, name):
    path = write_video(tmp_path / name, numbered(range(50)), options=ENCODINGS[name])
    clip, order = clip_of(path, 50), [*np.random.default_rng(0).integers(50, size=80), *range(49, -1, -1), *range(50)]
    assert numbers_of(clip[order]) == order
    with pytest.raises(jdl.RecordError, match=f"{name}.*longer than this video of 50 frames"):
        clip_of(path, 51)


def test_frames_that_an_edit_list_hides_are_no_frames(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", numbered(range(30)), options=f"{B_FRAMES} -g 12")
    subprocess.run(
        ["ffmpeg", "-v", "error", "-ss", "0.5", "-i", whole, "-c", "copy", tmp_path / "part.mp4"], check=True
    )
    assert numbers_of(clip_of(tmp_path / "part.mp4", 25)[::-1]) == list(range(29, 4, -1))


def test_a_rate_takes_the_nearest_frames_and_refuses_a_gap(tmp_path):
    even = write_video(tmp_path / "even.mkv", numbered(range(31)), fps=30)
    assert numbers_of(clip_of(even, 4, fps=3)) == [0, 10, 20, 30]
    assert numbers_of(clip_of(even, 8, fps=7)) == [0, 4, 9, 13, 17, 21, 26, 30]
    assert numbers_of(clip_of(even, 91, fps=90)) == [round(step / 3) for step in range(91)]
    uneven = write_video(tmp_path / "uneven.mp4", numbered(range(40)), options=ENCODINGS["variable_rate.mp4"])
    with pytest.raises(jdl.RecordError, match="uneven.mp4.*No frame is within half a period"):
        numbers_of(clip_of(uneven, 20, fps=5))


@pytest.mark.parametrize("matrix", ["bt709", "smpte170m", "bt2020nc"])
@pytest.mark.parametrize("span", ["tv", "pc"])
@pytest.mark.parametrize("codec", [H264, f"{ENCODINGS['vp9.webm']} -lossless 1"], ids=["h264", "vp9"])
def test_colours_follow_the_stream(tmp_path, matrix, span, codec):
    colours = np.array([[200, 30, 40], [20, 220, 60], [40, 50, 230], [10, 10, 10], [245, 245, 245]], np.uint8)
    frames = np.broadcast_to(colours[:, None, None], (5, 64, 96, 3))
    convert = f"-vf scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={span}"
    path = write_video(
        tmp_path / "a.mp4", frames, options=f"{codec} {convert} -colorspace {matrix} -color_range {span}"
    )
    assert np.abs([frame.pixels()[32, 48] for frame in clip_of(path, 5)] - colours.astype(int)).max() <= 4


@pytest.mark.parametrize(
    "turn, options",
    [(turn, H264) for turn in [(0, 1, -1, 0), (-1, 0, 0, -1), (-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0)]]
    + [((0, -1, 1, 0), ENCODINGS["vp9.webm"])],
)
def test_a_video_is_turned_as_ffmpeg_turns_it(tmp_path, turn, options):
    frames = np.zeros((2, 64, 96, 3), np.uint8)
    frames[:, :16, :48] = 255
    content = bytearray(write_video(path := tmp_path / "a.mp4", frames, options=options).read_bytes())
    a, b, c, d = (number << 16 for number in turn)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    pixels = clip_of(path, 2)[1].pixels()
    assert pixels.shape == ((96, 64, 3) if b else (64, 96, 3))
    assert np.abs(pixels.ravel() - first_frame_by_ffmpeg(path).astype(int)).mean() < 1


@pytest.mark.parametrize("name, more", [("a.mp4", ""), ("b.mp4", "-movflags faststart"), ("c.mkv", ""), ("d.avi", "")])
def test_a_cut_video(tmp_path, name, more):
    noise = np.random.default_rng(0).integers(256, size=(30, 64, 96, 3), dtype=np.uint8)
    content = write_video(path := tmp_path / name, noise, options=f"{H264} {more}").read_bytes()
    for length in [0, 20, len(content) // 2, len(content) * 4 // 5]:
        path.write_bytes(content[:length])
        with pytest.raises(jdl.RecordError, match=f"{name}, row 0: The video is cut short or damaged.*again"):
            clip_of(path, 2)


def test_a_damaged_frame_is_not_concealed(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(10, 64, 96, 3), dtype=np.uint8)
    content = bytearray(write_video(path := tmp_path / "a.mp4", noise).read_bytes())
    content[3000:3600] = bytes(600)
    path.write_bytes(content)
    with pytest.raises(jdl.RecordError, match="a.mp4.*damaged"):
        numbers_of(clip_of(path, 10))


@pytest.mark.parametrize(
    "options, damage",
    [
        (H264, bytes(64)),
        (ENCODINGS["hevc.mov"], bytes(64)),
        (f"{ENCODINGS['hevc.mov']} -x265-params hash=1", b"damage"),
        (ENCODINGS["vp9.webm"], b"damage"),
        (AV1, b"damage"),
    ],
    ids=["h264", "hevc", "hevc with checksums", "vp9", "av1"],
)
def test_damage_that_a_decoder_would_pass_over(tmp_path, options, damage):
    noise = np.random.default_rng(0).integers(256, size=(4, 64, 96, 3), dtype=np.uint8)
    content = write_video(path := tmp_path / "a.mp4", noise, options=options).read_bytes()
    assert clip_of(path, 4)[3].pixels().shape == (64, 96, 3)
    with av.open(path) as video:
        first = next(video.demux())
    for eighth in range(2, 7):
        at = first.pos + first.size * eighth // 8
        (path := tmp_path / f"{eighth}.mp4").write_bytes(content[:at] + damage + content[at + len(damage) :])
        with pytest.raises(jdl.RecordError, match=f"{eighth}.mp4.*damaged"):
            clip_of(path, 4)[0].pixels()


def test_another_ffmpeg_is_another_decoder(robot_folder, tmp_path, monkeypatch):
    robot, clips = jdl.LeRobotDataset(robot_folder), jdl.VideoFolder(robot_folder / "videos", 2)
    (rows := chunks_of(robot, cache="disk", cache_dir=tmp_path))[3]
    monkeypatch.setattr(av, "ffmpeg_version_info", "99.0")
    assert "99.0" in robot.traits().decoder == clips.traits().decoder and not robot.select("task").traits().decoder
    with mock.patch.object(Frame, "pixels", autospec=True, side_effect=Frame.pixels) as pixels:
        assert rows[3][TOP].any() and pixels.called


@pytest.mark.parametrize("options", [f"{B_FRAMES}:cabac=0", "-c:v mpeg4 -q:v 2 -bf 2"])
def test_b_frames_that_are_made_from_a_damaged_frame(tmp_path, options):
    noise = np.random.default_rng(0).integers(100, 140, size=(9, 64, 96, 3), dtype=np.uint8)
    content = bytearray(write_video(path := tmp_path / "a.mp4", noise, options=options).read_bytes())
    with av.open(path) as video:
        start, size = [(packet.pos, packet.size) for packet in video.demux()][1]  # Shown after the first B-frames
    content[start + size // 3 : start + size // 3 + 60] = bytes(60)
    path.write_bytes(content)
    first, second, *_ = clip_of(path, 9)
    assert first.pixels().shape == (64, 96, 3)
    with pytest.raises(jdl.RecordError, match="a.mp4.*damaged"):
        second.pixels()


def test_a_playlist_opens_no_other_file_or_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts", numbered(range(10)))
    with ShardServer(tmp_path) as server:
        for target in ["other.ts", tmp_path / "other.ts", f"{server.url}/other.ts"]:
            for text in [
                f"ffconcat version 1.0\nfile '{target}'\n",
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
            ]:
                (tmp_path / "list.mp4").write_text(text)
                with pytest.raises(jdl.RecordError, match="list.mp4.*FFmpeg cannot read it"):
                    clip_of(tmp_path / "list.mp4", 1)
        assert not server.requests


def test_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "a.mp4").touch()
    with pytest.raises(ImportError, match=r"\[video\]"):
        jdl.VideoFolder(tmp_path, 1)[0]


def test_decoders_and_handles_are_bounded(tmp_path):
    first = write_video(tmp_path / "0.mp4", numbered([5]))
    for number in range(1, count := 10_000):
        os.link(first, tmp_path / f"{number}.mp4")
    folder, process = jdl.VideoFolder(tmp_path, 1), psutil.Process()
    gc.disable()  # What is bounded only by the collector is not bounded
    try:
        for row in range(count):
            assert numbers_of(folder[row]["video"]) == [5]
            if row == 1000:
                handles, memory = process.num_fds(), process.memory_info().rss
        assert process.num_fds() <= handles and process.memory_info().rss < memory + 100e6
        assert sum(type(each) is decoder.Decoder for each in gc.get_objects()) <= 256
    finally:
        gc.enable()


def test_lerobot_rows(robot_folder):
    robot = jdl.LeRobotDataset(robot_folder)
    order = np.random.default_rng(0).permutation(len(robot))
    rows = robot[order]
    assert (robot.fps, robot.cameras, len(robot)) == (10, CAMERAS, 41)
    assert numbers_of(rows[TOP]) == rows["index"].tolist() == order.tolist()
    assert numbers_of(rows[WRIST]) == (order + 2048).tolist()
    assert rows["action"].dtype == np.float32 and (rows["action"] == order[:, None] * [1, -1]).all()
    assert rows["task"].tolist() == [["Push the block", "Pull it back"][n % 2] for n in rows["episode_index"]]
    assert np.allclose(robot.stats["action"]["std"], rows["action"].std(axis=0))
    some = jdl.LeRobotDataset(robot_folder, episodes=np.array([4, 1]))
    assert numbers_of(some.select(TOP)[:][TOP]) == some[:]["index"].tolist() == [*range(33, 41), *range(7, 19)]
    assert some.data_fingerprint() != jdl.LeRobotDataset(robot_folder, episodes=[4, 0]).data_fingerprint()


def test_lerobot_opens_without_its_videos(own_copy):
    shutil.rmtree(own_copy / "videos")
    row = jdl.LeRobotDataset(own_copy)[3]
    with pytest.raises(jdl.RecordError, match=r"0\.mp4: The video is missing"):
        row[TOP].pixels()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"codebase_version": "v4.0"}, "info.json.*'v4.0' is not v2.1 or v3.0"),
        ({"fps": 0}, "info.json.*fps"),
        ({"total_frames": 40}, r"episodes.*\(5, 41\).*info.json states \(5, 40\)"),
        ({"data_path": "../other.parquet"}, "out of the folder"),
        ({"features": {"sound": {"dtype": "audio"}}}, "info.json gives 'sound' the kind 'audio'.*fields="),
        ({"features": {"language_events": {"dtype": "language"}}}, "the kind 'language'.*fields="),
        ({"features": {TOP: {"dtype": "video", "info": {"video.is_depth_map": True}}}}, "the kind 'depth'.*fields="),
        ({"features": {"force": {"dtype": "float32"}}}, r"\.parquet lacks the columns \['force'\].*fields="),
    ],
)
def test_lerobot_metadata_that_cannot_be_used(own_copy, change, message):
    info = own_copy / "meta" / "info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | change))
    with pytest.raises(jdl.ConfigurationError, match=message):
        jdl.LeRobotDataset(own_copy)
    if "features" in change:
        assert jdl.LeRobotDataset(own_copy, fields=["action", "task"])[0].keys() == {"action", "task"}


def test_lerobot_files_that_disagree_with_the_metadata(own_copy):
    table = pq.read_table(path := min(own_copy.glob("data/*/*.parquet")))
    pq.write_table(table.slice(1), path)
    with pytest.raises(jdl.ConfigurationError, match=f"{path.name} has {len(table) - 1} rows.*episodes="):
        jdl.LeRobotDataset(own_copy)
    assert len(jdl.LeRobotDataset(own_copy, episodes=[2, 3])[:]["task"]) == 14
    for name, value in [("episode_index", 9), ("task_index", 9), ("timestamp", np.nan)]:
        values = pa.array([value] * len(table), table[name].type)
        pq.write_table(table.set_column(table.column_names.index(name), name, values), path)
        with pytest.raises(jdl.RecordError, match=f"{path.name}, row 2, column '{name}'.*disagrees"):
            jdl.LeRobotDataset(own_copy)[2]
    pq.write_table(table.set_column(2, "timestamp", pa.array(table["timestamp"].to_numpy() + 0.1)), path)
    with pytest.raises(jdl.RecordError, match="disagrees|No frame is within"):  # Never the next episode's first frame
        jdl.LeRobotDataset(own_copy)[6][TOP].pixels()
    pq.write_table(table, path)
    write_video(video := min(own_copy.glob(f"videos/**/{TOP}/**/*.mp4")), numbered(range(6)))
    with pytest.raises(jdl.RecordError, match=f"{video.name}: No frame is within half a period"):
        jdl.LeRobotDataset(own_copy)[6][TOP].pixels()


@pytest.mark.parametrize("files", [[0, 0, 0, 1, 1], [0, 1, 7, 7, 7]], ids=["converted", "merged"])
def test_lerobot_episodes_that_are_listed_under_the_wrong_file(tmp_path, files):
    """LeRobot 0.4's converter lists a file's first episode under the file before, and its merge names absent files."""
    write_lerobot(tmp_path, LENGTHS, cameras=[])
    table = pq.read_table(path := next(tmp_path.glob("meta/episodes/*/*.parquet")))
    for name, values in {"data/chunk_index": [0] * 5, "data/file_index": files}.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values))
    pq.write_table(table, path)
    assert jdl.LeRobotDataset(tmp_path)[:]["index"].tolist() == list(range(41))
    assert jdl.LeRobotDataset(tmp_path, episodes=[4, 2])[:]["index"].tolist() == [*range(33, 41), *range(19, 24)]


def test_lerobot_with_only_some_episodes_downloaded(own_copy):
    min(own_copy.glob("data/*/*.parquet")).unlink()
    assert jdl.LeRobotDataset(own_copy, episodes=[4, 2])[:]["index"].tolist() == [*range(33, 41), *range(19, 24)]


def chunks_of(robot, **options):
    rows = robot.windows({TOP: [-1, 0], WRIST: [0], "action": range(4)}, edges="clamp")
    return rows.select(TOP, WRIST, "action", "index").map(jdl.decode_images((32, 48), field=CAMERAS, **options))


def check_chunks(batches):
    """The rows that `batches` hold, each of which must have its own frames."""
    rows, firsts = [], np.cumsum([0, *LENGTHS])
    for batch in batches:
        index = np.asarray(batch["index"])
        assert (numbers_in(batch[TOP]) == np.stack([index - ~np.isin(index, firsts), index], 1)).all()
        assert (numbers_in(batch[WRIST])[:, 0] == index + 2048).all() and (batch["action"][:, 0, 0] == index).all()
        rows += index.tolist()
    return rows


@pytest.mark.parametrize("workers", ["thread", "process"])
def test_lerobot_with_workers_and_after_a_resume(robot_folder, workers):
    def loader(**options):
        return jdl.DataLoader(chunks_of(jdl.LeRobotDataset(robot_folder)), batch_size=6, shuffle=True, **options)

    expected = check_chunks(loader())
    assert sorted(expected) == list(range(41)) != expected
    with loader(num_workers=2, worker_type=workers) as first:
        begun, state = check_chunks(next(first) for _ in range(3)), first.get_state()
    (second := loader()).set_state(json.loads(json.dumps(state)))
    assert begun + check_chunks(second) == expected


def test_cameras_that_are_image_columns(tmp_path):
    robot = jdl.LeRobotDataset(write_lerobot(tmp_path, LENGTHS, kind="image"))
    assert robot.cameras == CAMERAS and check_chunks([chunks_of(robot)[:]]) == list(range(41))


def test_only_the_frames_that_are_wanted_are_decoded(robot_folder):
    robot, offsets = jdl.LeRobotDataset(robot_folder), {TOP: [-1, 0], "action": range(5)}
    step = jdl.decode_images(None, field=CAMERAS)
    for rows in [robot.windows(offsets).map(step), robot.map(step).windows(offsets)]:
        with mock.patch.object(Frame, "pixels", autospec=True, side_effect=Frame.pixels) as pixels:
            assert rows[0][TOP].shape == (2, 64, 96, 3) and pixels.call_count == 3


@pytest.mark.parametrize("cache", ["memory", "disk"])
@pytest.mark.parametrize("options", [{}, {"resize": "random"}, {"mode": "L"}])
def test_caches_serve_frames(own_copy, tmp_path, cache, options):
    def cached():
        return chunks_of(jdl.LeRobotDataset(own_copy), cache=cache, cache_dir=tmp_path / "cache", **options)

    expected, rows = chunks_of(jdl.LeRobotDataset(own_copy), **options)[:][TOP], cached()
    assert (rows[:][TOP] == expected).all()
    with mock.patch.object(Frame, "pixels", side_effect=AssertionError):
        assert ((cached() if cache == "disk" else rows)[:][TOP] == expected).all()
    write_video(min(own_copy.glob(f"videos/**/{TOP}/**/*.mp4")), np.zeros((24, 64, 96, 3), np.uint8))
    assert not cached()[3][TOP].any()


def test_random_clips_are_drawn_as_crops_are(tmp_path):
    paths = [write_video(tmp_path / "a.mp4", numbered(range(12)), options=B_FRAMES)] * 40
    clips = jdl.VideoFolder(paths, 8, start="random", labels=np.arange(40)).map(jdl.decode_images(24, field="video"))

    def starts(epoch, **options):
        with jdl.DataLoader(clips, **{"batch_size": 40} | options) as loader:
            loader.set_epoch(epoch)
            batches = list(loader)
        found = np.concatenate([numbers_in(batch["video"]) for batch in batches])
        assert (np.diff(found) == 1).all()
        return found[np.concatenate([batch["label"] for batch in batches]).argsort(), 0].tolist()

    assert starts(0) == starts(0, batch_size=7, shuffle=True, num_workers=2) != starts(1)
    assert set(starts(0)) == set(range(5)) and len(set(starts(0, weights=np.arange(40) == 0))) > 2


def test_steps_of_a_random_clip_do_not_depend_on_what_was_read_before(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered(range(40)))
    used, fresh = (
        jdl.DataLoader(
            jdl.VideoFolder([path], 4, start="random").steps().map(jdl.decode_images(24, field="video")), batch_size=2
        )
        for _ in range(2)
    )
    used.batch_at(0, epoch=0)
    assert (used.batch_at(0, epoch=1)["video"] == fresh.batch_at(0, epoch=1)["video"]).all()


def test_a_short_video_can_be_skipped(tmp_path):
    paths = [write_video(tmp_path / f"{count}.mp4", numbered(range(count))) for count in (9, 3, 8)]
    clips = jdl.VideoFolder(paths, 8).map(jdl.decode_images(24, field="video"))
    with jdl.DataLoader(clips, batch_size=3, on_error="skip") as loader, pytest.warns(UserWarning):
        assert next(iter(loader))["video"].shape == (3, 8, 24, 24, 3) and loader.skipped[0].file == str(paths[1])


def test_the_sources_conform(robot_folder):
    jdl.test_source(chunks_of(jdl.LeRobotDataset(robot_folder), resize="random"))
    jdl.test_source(jdl.LeRobotDataset(robot_folder))
    jdl.test_source(jdl.VideoFolder(robot_folder / "videos", 3, start="random"))


def test_inspect_knows_both_folders(robot_folder, capsys):
    main(["inspect", str(robot_folder)])
    report = capsys.readouterr().out
    assert "jdl.LeRobotDataset(" in report and "5 episodes" in report and "fps: 10" in report
    main(["inspect", str(robot_folder / "videos")])
    report = capsys.readouterr().out
    assert "jdl.VideoFolder(" in report and "Frame(" in report


def test_a_transport_stream_is_refused_with_the_fix(tmp_path):
    with pytest.raises(jdl.RecordError, match="ffmpeg -i FILE -c copy"):
        clip_of(write_video(tmp_path / "clip.ts", numbered(range(10))), 2)
