"""Random folders with stray files and links, against a model that knows what was put there. Seeded."""

import io
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from PIL import Image

import jax_dataloader as jdl
from jax_dataloader.views.lengths import RowLengths

STRAYS = ["{}.bak", "{}.md5", "{}~", "{}.part", "{}.idx"]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def tar_of(*texts):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for number, text in enumerate(texts):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return file.getvalue()


def litter(rng, root, files):
    """Adds what must change nothing, apart from links."""
    for file in rng.sample(files, rng.randint(0, len(files))):
        write(file.with_name(rng.choice(STRAYS).format(file.name)), b"stray")
    for name in rng.sample(["README.md", ".DS_Store", f".trash/{files[0].name}", "docs/notes.txt"], 2):
        write(root / name, b"stray")


def link_again(rng, root, files):
    """Adds links to what is listed anyway."""
    for number in range(rng.randint(0, 4)):
        file, name = rng.choice(files), f"{rng.choice('0z')}link{number}"
        place, target = rng.choice([(file.parent, root), (root, file.parent), (file.parent, root.parent)])
        (place / name).symlink_to(target)
        file.with_name(name + file.suffix).symlink_to(file.name)


def copy_to_store(root):
    fsspec.filesystem("memory").pipe({str(path): path.read_bytes() for path in root.rglob("*") if path.is_file()})
    return f"memory:/{root}"


@pytest.mark.parametrize("suffix", [".tar", ".csv"])
@pytest.mark.parametrize("seed", range(8))
def test_a_folder_of_shards_gives_each_row_once(tmp_path, suffix, seed):
    def rows(paths):
        if suffix == ".tar":
            return [row["txt"] for row in jdl.TarDataset(paths)]
        return [str(number) for number in jdl.TableDataset(paths)[:]["n"].tolist()]

    def content(number):
        return tar_of(str(number)) if suffix == ".tar" else b"n\n%d\n" % number

    rng, root = random.Random(seed), tmp_path / "data"
    names = sorted(f"{rng.choice(['', 'a/', 'a/b/', 'latest/'])}train-{n}{suffix}" for n in range(rng.randint(1, 6)))
    files = [write(root / name, content(number)) for number, name in enumerate(names)]
    expected = [str(number) for number in range(len(files))]
    litter(rng, root, files)
    assert rows(copy_to_store(root)) == expected
    link_again(rng, root, files)
    write(tmp_path / f"elsewhere/more{suffix}", content(99))
    for name in ["zz1", "zz2"]:
        (root / name).symlink_to(tmp_path / "elsewhere")
    assert rows(root) == [*expected, "99"]
    write(rng.choice(files).with_name(f"{rng.choice(['val', 'TEST', 'x_dev'])}-0{suffix}"), content(0))
    with pytest.raises(jdl.ConfigurationError, match="several splits"):
        rows(root)


@pytest.mark.parametrize("seed", range(12))
def test_class_folders_give_each_file_its_class(tmp_path, seed):
    rng, root = random.Random(seed), tmp_path / "train"
    classes = [str(number) for number in range(12)] if seed % 2 else ["bullet_train", "cat", "dog", "test_tube"]
    names = sorted(f"{rng.choice(classes)}/{rng.choice(['', 'more/'])}{n}.jpg" for n in range(rng.randint(2, 20)))
    files = [write(root / name, name.encode()) for name in names]
    for name in classes:
        write(root / name / ".keep", b"")
    litter(rng, root, files)
    held_out = write(tmp_path / "val" / classes[-1] / "0.jpg", b"")
    sources = [jdl.ImageFolder(copy_to_store(root))]
    link_again(rng, root, files)
    for source in [*sources, jdl.ImageFolder(root)]:
        assert [row["image"].decode() for row in source] == names and source.classes == classes
        assert source.labels.tolist() == [classes.index(name.split("/")[0]) for name in names]
    assert jdl.ImageFolder(held_out.parents[1]).labels.tolist() == [len(classes) - 1]


@pytest.mark.parametrize(
    ("suffix", "source"),
    [("png", jdl.ImageFolder), ("wav", jdl.AudioFolder), ("mp4", lambda path: jdl.VideoFolder(path, 2))],
)
def test_a_split_of_any_media_has_the_classes_of_its_training_split(tmp_path, suffix, source):
    for folder in ["train/bird", "train/cat", "test/cat"]:
        write(tmp_path / folder / f"0.{suffix}", b"")
    test = source(tmp_path / "test")
    assert test.labels.tolist() == [1] and f"classes from '{tmp_path / 'train'}'" in repr(test)


def test_an_image_loader_keeps_its_classes_when_it_loads_another_folder(tmp_path):
    Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "PNG")
    for folder in ["seen/bird", "seen/cat", "new/cat"]:
        write(tmp_path / folder / "0.png", picture.getvalue())
    loader = jdl.ImageLoader(tmp_path / "seen", (4, 4))
    loader.load(tmp_path / "new")
    assert next(loader)[1].tolist() == [1] and loader.classes == ["bird", "cat"]


def test_the_splits_of_an_llmc_or_tfds_folder_are_not_joined(tmp_path):
    header = np.array([20240520, 1, 9, *[0] * 253], "<i4").tobytes()
    for name in ["fineweb_train_000001.bin", "fineweb_val_000000.bin"]:
        write(tmp_path / name, header + bytes(18))
    with pytest.raises(jdl.ConfigurationError, match="several splits"):
        jdl.TokenDataset(tmp_path, 8)
    assert len(jdl.TokenDataset(tmp_path / "*.bin", 8)) == 2
    with pytest.raises(jdl.ConfigurationError, match="several splits"):
        jdl.TFRecordDataset(Path(__file__).parent / "samples/tfds/shapes/1.0.0")


def test_cached_lengths_do_not_outlive_a_shard_of_the_same_size(tmp_path):
    for middle in [3, 9]:
        with tarfile.open(tmp_path / "a.tar", "w") as tar:
            for row, length in enumerate([*[1, 2] * 10, middle, *[1, 2] * 10]):
                np.save(file := io.BytesIO(), np.ones(length, np.uint8))
                member = tarfile.TarInfo(f"{row}.npy")
                member.size = file.tell()
                tar.addfile(member, io.BytesIO(file.getvalue()))
        assert RowLengths(jdl.TarDataset(tmp_path / "a.tar").select("npy")).deciding.max() == middle


CAPPED = """
import resource
from jax_dataloader.storage.listing import expand_braces

pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (500 << 20),) * 2)
for pattern in ["s{000000000..999999999}.tar", "{0..9999}/{0..9999}/{0..9999}.tar", "{a,b}" * 40]:
    try:
        expand_braces(pattern)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory needs Linux")
def test_a_huge_brace_range_is_refused_under_a_cap():
    done = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True, timeout=120, check=True)
    assert done.stdout.count("limit of 2,000,000 names") == 3
