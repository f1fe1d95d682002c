"""Hand the metadata in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser(delimiters=["="])
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license=settings["license"],
    keywords=settings["keywords"].split(),
    python_requires=">=" + settings["min_python"],
    packages=find_packages(include=["ocar_repro*"]),
    package_data={"ocar_repro": ["py.typed", "*.csv", "_cpu/*.c", "_cpu/*.h", "_data/*.npz"]},
    install_requires=settings["requirements"].split(),
    extras_require={
        extra: settings[f"{extra}_requirements"].split()
        for extra in ("dev", "timm", "tensorboard", "transformers")
    },
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["ocar_repro=ocar_repro._modidx:d"],
    },
)
