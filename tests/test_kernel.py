"""The C kernel is in use, checks its arguments, and survives damaged files under AddressSanitizer."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jax_dataloader import RecordError
from jax_dataloader.images.painting import decode_image, decoder_name, painter

ROOT = Path(__file__).resolve().parent.parent
pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and not list(ROOT.glob("jax_dataloader/images/_kernel*")),
    reason="The kernel was not built. The README says what it needs.",
)


def test_the_kernel_is_in_use():
    assert decoder_name().startswith("the kernel")


def test_arguments_that_do_not_fit_are_refused():
    picture, window, out = (bytes(12), 2, 2, 1, False), [0, 0, 2, 2, 4, 4, 0], np.ones((1, 1, 4, 4, 3), np.uint8)
    assert painter().paint([picture], np.float64(window), out, False) == [] and not out.any()
    for pictures, windows, target in [
        ([(bytes(11), 2, 2, 1, False)], window, out),
        ([(bytes(12), 2, 2, 9, False)], window, out),
        ([picture] * 2, window * 2, out),
        ([picture], window[:6], out),
        ([picture], [0, 0, 2, 2, 5, 4, 0], out),
        ([picture], [np.nan, 0, 2, 2, 4, 4, 0], out),
        ([picture], window, out[..., ::-1]),
        ([picture], window, out[0]),
    ]:
        with pytest.raises(ValueError):
            painter().paint(pictures, np.float64(windows), target, False)


@pytest.mark.parametrize("name", ["4x2", "2x4-progressive"])
def test_windows_of_files_with_rare_samplings(name):
    """cjpeg wrote these. On such files libjpeg's own cropping gives wrong colours, and its skipping may hang."""
    path = ROOT / "tests" / "samples" / "jpeg" / f"{name}.jpg"
    pictures = [(path.read_bytes(), 200, 200, 1, True), (Image.open(path).tobytes(), 200, 200, 1, False)]
    rng = np.random.default_rng(0)
    for size in [120, 30, 15] * 30:
        window, out = [*rng.integers(0, 80, 2), 120, 120, size, size, 1], np.empty((2, 1, size, size, 3), np.uint8)
        assert painter().paint(pictures, np.float64([window] * 2), out, False) == []
        assert np.abs(out[0].astype(int) - out[1]).max() <= (0 if size == 120 else 12)


def test_a_fault_in_a_file_of_a_rare_sampling_is_not_left_to_pillow():
    data = (ROOT / "tests" / "samples" / "jpeg" / "4x2.jpg").read_bytes()
    with pytest.raises(RecordError, match="damaged"):
        decode_image(data[: len(data) // 2] + bytes(9000) + data[-2:])


@pytest.mark.skipif(sys.platform != "linux", reason="The sanitizer is loaded as Linux does it")
def test_mutated_files_under_address_sanitizer(tmp_path):
    flags = ["-O1", "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    flags += ["-Wall", "-Werror", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(["gcc", *flags, *ROOT.glob("kernel/*.c"), "-ljpeg", "-o", tmp_path / "_kernel.so"], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    env = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    count = os.environ.get("KERNEL_MUTATIONS", "600")
    command = [sys.executable, ROOT / "tests" / "kernel_program.py", "0", count]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    assert 0.25 < int(run.stdout.split()[0]) / int(count) < 0.75
