"""`decode_audio` against sox, and on the sources that hold sound: Hugging Face datasets, Parquet and tar files."""

import io
import shutil
import subprocess
import tarfile
import warnings

import numpy as np
import pytest
import soundfile

import jax_dataloader as jdl

RAW = ["-t", "raw", "-e", "float", "-b", "32"]


@pytest.fixture
def sox():
    if shutil.which("sox") is None:
        warnings.warn("Audio was not checked against sox. Install Debian's sox and libsox-fmt-mp3.", stacklevel=1)
        pytest.skip("needs sox")

    def run(*arguments, given=None):
        command = ["sox", "-V1", "--no-dither", *map(str, arguments)]
        return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout

    return run


def write_with(sox, path, rate, *options, piped=False):
    """A stereo sweep whose second half is noisy, so that a variable bit rate varies."""
    time = np.arange(rate + 37)[:, None] / rate
    sweep = 0.4 * np.sin(2 * np.pi * time * ([200, 500] + 700 * time))
    samples = np.float32(sweep + (time > 0.5) * np.random.default_rng(0).normal(0, 0.03, sweep.shape)).tobytes()
    output = ["-t", path.suffix[1:], "-"] if piped else [path]
    data = sox(*RAW, "-r", rate, "-c", 2, "-", *options, *output, given=samples)
    if piped:
        path.write_bytes(data)
    return path


def decibels(found, expected):
    return 10 * np.log10(np.mean(expected**2) / max(np.mean((found - expected) ** 2), 1e-20))


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("suffix", "rate", "options"),
    [
        ("wav", 16_000, "-e signed -b 16"),
        ("wav", 44_100, "-e signed -b 24"),
        ("wav", 8000, "-e unsigned -b 8"),
        ("wav", 8000, "-e mu-law -b 8"),
        ("wav", 48_000, "-e float -b 32"),
        ("flac", 16_000, "-b 16"),
        ("flac", 22_050, "-b 24"),
        ("ogg", 32_000, ""),
    ],
)
def test_samples_and_lengths_are_those_of_sox(sox, tmp_path, suffix, rate, options, piped):
    path = write_with(sox, tmp_path / f"clip.{suffix}", rate, *options.split(), piped=piped)
    for channels in (1, 2):
        clips = jdl.AudioFolder(tmp_path).map(jdl.decode_audio(16_000, mono=channels == 1))
        expected = np.frombuffer(sox(path, *RAW, "-r", 16_000, "-c", channels, "-"), np.float32)
        found = clips[0]["audio"]
        assert found.dtype == np.float32 and found.shape == (len(expected) // channels, 2)[:channels]
        assert clips.row_lengths().tolist() == [len(found)]
        assert decibels(found.ravel(), expected) > (75 if rate == 16_000 else 35)  # The two filters differ near 8 kHz


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(("rate", "quality"), [(44_100, 128), (44_100, -4.2), (22_050, -4.2), (8000, 32)])
def test_mp3_is_read_to_its_end_with_or_without_a_stated_length(sox, tmp_path, rate, quality, piped):
    path = write_with(sox, tmp_path / "clip.mp3", rate, "-C", quality, piped=piped)
    clips = jdl.AudioFolder(tmp_path).map(jdl.decode_audio(rate))
    found, expected = clips[0]["audio"], np.frombuffer(sox(path, *RAW, "-c", 1, "-"), np.float32)
    assert clips.row_lengths().tolist() == [len(found)] and rate + 37 <= len(found) < rate + 4000
    # Decoders differ in how much of the encoder's delay they keep.
    middle = found[rate // 2 : rate // 2 + 2000]
    shift = np.correlate(expected[rate // 2 - 3000 : rate // 2 + 5000], middle).argmax() - 3000
    assert decibels(found[3000 : rate - 2000], expected[3000 + shift : rate - 2000 + shift]) > 50


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3", "a.sph"])
def test_a_file_that_is_cut_short_is_refused(sox, tmp_path, name):
    data = write_with(sox, tmp_path / name, 44_100, *([] if name[2:] in ("ogg", "mp3") else ["-b", 16])).read_bytes()
    for size in [len(data) // 3, len(data) - 7]:
        (tmp_path / name).write_bytes(data[:size])
        with pytest.raises(jdl.RecordError, match=f"{name}, row 0"):
            jdl.AudioFolder(tmp_path).map(jdl.decode_audio(16_000))[0]


@pytest.fixture(scope="module")
def files():
    encoded = []
    for number in range(12):
        soundfile.write(file := io.BytesIO(), np.full(400 + 100 * number, number / 16), 8000, format="FLAC")
        encoded.append(file.getvalue())
    return encoded


def check_epoch(clips, field="audio", **options):
    assert clips.row_lengths(field).tolist() == [400 + 100 * number for number in range(12)]
    seen = []
    with jdl.DataLoader(clips, shuffle=True, buckets=jdl.Buckets(3, budget=4000), **options) as loader:
        for batch, mask in loader:
            for samples, length in zip(batch[field][mask], batch[f"{field}_length"][mask], strict=True):
                seen.append(number := (length - 400) // 100)
                assert (samples[:length] == number / 16).all() and not samples[length:].any()
    assert sorted(seen) == list(range(12))


def test_a_tar_field(files, tmp_path):
    with tarfile.open(tmp_path / "speech.tar", "w") as archive:
        for number, data in enumerate(files):
            member = tarfile.TarInfo(f"{number:02}.flac")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    clips = jdl.TarDataset(tmp_path / "speech.tar").map(jdl.decode_audio(8000, field="flac"))
    check_epoch(clips, "flac", num_workers=2)


def test_a_hugging_face_column_needs_no_torchcodec(files, tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"audio": files, "text": list("abcdefghijkl")})
    table = table.cast_column("audio", datasets.Audio(sampling_rate=16_000))
    step = jdl.decode_audio(8000)
    check_epoch(jdl.as_source(table).map(step))
    table.to_parquet(path := str(tmp_path / "speech.parquet"))
    check_epoch(jdl.ParquetDataset(path).map(step))
    stream = datasets.IterableDataset.from_parquet(path, cache_dir=str(tmp_path))
    (batch,) = jdl.DataLoader(jdl.as_source(stream).map(step).map(jdl.pad(1500)), batch_size=12)
    assert batch["audio_length"].tolist() == list(range(400, 1600, 100)) and batch["audio"][8, 0] == 0.5
