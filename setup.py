"""Hands the version, requirements and extras in settings.ini to setuptools, and describes the image kernel."""

import os
import sys
from configparser import ConfigParser
from pathlib import Path

from setuptools import Extension, setup

settings = ConfigParser()
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
defaults = settings.defaults()
extras = {name: text.strip().splitlines() for name, text in settings["extras"].items() if name not in defaults}
extras["all"] = [
    line for name in ["hf", "records", "cloud", "audio", "video", "xarray", "plot"] for line in extras[name]
]

# Compilers do not look in conda's or Homebrew's folders by themselves.
prefixes = [os.environ.get("CONDA_PREFIX"), "/opt/homebrew/opt/jpeg-turbo", "/usr/local/opt/jpeg-turbo"]
prefixes = [Path(each) for each in prefixes if each and Path(each, "include", "jpeglib.h").exists()][:1]
libraries = [str(prefix / "lib") for prefix in prefixes]

kernel = Extension(
    "jax_dataloader.images._kernel",
    sorted(path.as_posix() for path in Path("kernel").glob("*.c")),
    depends=["kernel/kernel.h"],
    include_dirs=[str(prefix / "include") for prefix in prefixes],
    library_dirs=libraries,
    runtime_library_dirs=libraries,
    libraries=["jpeg"] if sys.platform == "win32" else ["jpeg", "m"],
    # Fused multiply-adds would round the filter's weights differently on some processors.
    extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-ffp-contract=off", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,  # Without a compiler or the headers, the install goes on and the portable path is used
)

setup(
    ext_modules=[kernel],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    version=defaults["version"],
    install_requires=defaults["requirements"].strip().splitlines(),
    extras_require=extras,
)
