"""The disk cache across processes, kills, a disk that fills up, and releases."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jax_dataloader.storage.cachefolder import entry_folders
from jax_dataloader.storage.diskcache import cached

# Writes half of an entry, says so, and writes the rest when it is sent a line.
BUILDER = """
import sys
import numpy as np
from jax_dataloader.storage.diskcache import cached

def build(writer):
    writer.append("x", np.arange(5))
    print("building", flush=True)
    input()
    writer.append("x", np.arange(5, 10))

print("asking", flush=True)
print(cached("test", 0, build, folder=sys.argv[1]).arrays["x"].sum())
"""


def start_builder(folder):
    process = subprocess.Popen(
        [sys.executable, "-c", BUILDER, str(folder)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    assert process.stdout.readline() == "asking\n"
    return process


def test_two_processes_build_once(tmp_path):
    with start_builder(tmp_path) as first:
        assert first.stdout.readline() == "building\n"
        with start_builder(tmp_path) as second:
            assert first.communicate("\n", timeout=60)[0] == "45\n"
            assert second.communicate("\n", timeout=60)[0] == "45\n"


def test_a_kill_mid_write_leaves_nothing_that_is_read(tmp_path):
    with start_builder(tmp_path) as victim:
        assert victim.stdout.readline() == "building\n"
        victim.kill()
    assert [path.suffix for path in entry_folders(tmp_path)] == [".partial"]
    entry = cached("test", 0, lambda writer: writer.append("x", np.arange(3)), folder=tmp_path)
    assert entry.arrays["x"].tolist() == [0, 1, 2]
    assert entry_folders(tmp_path) == [entry.path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_running_out_of_room_mid_write_names_the_cause(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))"
    command = [sys.executable, "-B", "-c", limit + BUILDER, str(tmp_path)]
    result = subprocess.run(command, input="\n", capture_output=True, text=True, timeout=60)
    assert "DataLoaderError: There is no room for the cache" in result.stderr
    assert entry_folders(tmp_path) == []


def test_format_1_still_opens(tmp_path):
    shutil.copytree(Path(__file__).parent / "samples" / "diskcache", tmp_path, dirs_exist_ok=True)
    entry = cached("sample", {"version": 1}, lambda _: pytest.fail("built again"), folder=tmp_path)
    assert entry.arrays["x"].tolist() == [[0, 1, 2], [3, 4, 5]] and entry.arrays["x"].dtype == np.int16
    assert entry.meta == {"classes": ["cat", "dog"]}
