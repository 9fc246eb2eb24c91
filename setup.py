"""Hands the version, requirements and extras in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser()
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
defaults = settings.defaults()
extras = {name: text.strip().splitlines() for name, text in settings["extras"].items() if name not in defaults}
extras["all"] = [line for name in ["hf", "records", "cloud", "audio", "plot"] for line in extras[name]]

setup(
    version=defaults["version"],
    install_requires=defaults["requirements"].strip().splitlines(),
    extras_require=extras,
)
