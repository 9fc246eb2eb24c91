"""The site's pages: those of the sidebar, in learning order, and the internal ones that they link to."""

import functools
import importlib
import json
import re
from pathlib import Path
from typing import Any

NOTEBOOKS = Path(__file__).resolve().parent.parent / "nbs"

# Section (sections within sections are joined by a slash), folder under nbs/, and pages. A `*` stands for the folder's
# pages that are named nowhere, and a `+` for those of them that define a public name. So a new page needs no entry.
OUTLINE = [
    ("", "", "index"),
    ("Tutorials", "tutorials", "*"),
    ("Recipes/Images and video", "recipes", "tfds_imagenet labels_in_a_csv segmentation detection two_views"),
    ("Recipes/Images and video", "recipes", "video_classification"),
    ("Recipes/Language", "recipes", "tool_calls preference_pairs prompt_groups masked_lm source_and_target"),
    ("Recipes/Speech", "recipes", "speech speech_manifest"),
    ("Recipes/Running a job", "recipes", "gradient_accumulation batch_inference loss_spike"),
    ("Recipes/Other data", "recipes", "manifest windows large_arrays *"),
    ("Guides", "guides", "guarantees containers write_a_source object_stores block_order pretraining * formats"),
    ("Coming from", "guides", "from_pytorch from_tf_data from_grain from_webdataset from_jax_dataloader from_jaxio"),
    ("Coming from", "guides", "from_xlstm_jax"),
    ("", "", "benchmarks"),
    ("API", "api", "index"),
    ("API/Loaders", "api/loaders", "dataloader ../engine/options ../engine/hostfields base jax tables image +"),
    ("API/Sources and views", "api", "source/index source/+ fields adapters/+ ordering/blocks"),
    ("API/Sources and views", "api/views", "map filter select windows steps numbered padding +"),
    ("API/Tables", "api/tables", "+"),
    ("API/Images, video and audio", "api", "images/folder images/+ video/+ audio/folder audio/+"),
    ("API/Shards", "api/shards", "tar parquet tfrecord tfds +"),
    ("API/Language models", "api", "text/tokens text/tokenize text/chat text/preferences text/prompts text/+ lm/+"),
    ("API/Transforms", "api/transforms", "index core geometry color +"),
    ("API", "api", "pipeline/dataset cli/index"),
    ("API/Utilities", "api", "memory progress utils exceptions tests **/+"),
    ("Internals", "", "guides/architecture api/engine/core api/engine/routes api/ordering/index guides/contributing"),
]
PUBLIC_MODULES = ["", ".exceptions", ".loaders", ".pipeline", ".sharding", ".tests"]

Contents = list[dict[str, Any]]


def _defining_pages() -> set[Path]:
    modules = [importlib.import_module(f"jax_dataloader{name}") for name in PUBLIC_MODULES]
    homes = {getattr(getattr(module, name), "__module__", "") for module in modules for name in module.__all__}
    paths = [Path("api", *home.split(".")[1:]) for home in homes if home.startswith("jax_dataloader.")]
    return {page for path in paths for page in [path.with_suffix(".ipynb"), path / "index.ipynb"]}


@functools.cache
def sections() -> dict[Path, str]:
    """The pages of the sidebar, in order, each with its section."""
    defining = _defining_pages()

    def find(folder: str, name: str) -> list[Path]:
        paths = NOTEBOOKS.glob(Path(folder, f"{name.replace('+', '*')}.*").as_posix())
        pages = [path.resolve().relative_to(NOTEBOOKS) for path in paths if path.suffix in (".ipynb", ".qmd")]
        return sorted(page for page in pages if "/." not in page.as_posix() and ("+" not in name or page in defining))

    places = [(section, folder, name) for section, folder, names in OUTLINE for name in names.split()]
    named = {page for _, folder, name in places if name[-1] not in "*+" for page in find(folder, name)}
    found: dict[Path, str] = {}
    for section, folder, name in places:
        if name[-1] not in "*+" and not find(folder, name):
            raise FileNotFoundError(f"The sidebar names nbs/{folder}/{name}, which does not exist")
        for page in find(folder, name):
            if name[-1] not in "*+" or page not in named:
                found.setdefault(page, section)
    return found


def rendered() -> list[Path]:
    """The pages of the sidebar, and all that their links lead to."""
    pages = list(sections())
    for page in pages:  # It grows on the way
        text = (NOTEBOOKS / page).read_text(encoding="utf-8")
        if page.suffix == ".ipynb":
            text = "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
        for link in re.findall(r"\]\(([\w./]+\.ipynb)", text):
            target = (NOTEBOOKS / page.parent / link).resolve().relative_to(NOTEBOOKS)
            if target not in pages and (NOTEBOOKS / target).exists():
                pages.append(target)
    return pages


def sidebar() -> Contents:
    """Quarto's `contents`."""
    tree: dict[str, Contents] = {"": []}

    def contents_of(section: str) -> Contents:
        if section not in tree:
            parent, _, title = section.rpartition("/")
            contents_of(parent).append({"section": title, "contents": tree.setdefault(section, [])})
        return tree[section]

    for page, section in sections().items():
        contents_of(section).append(
            {"href": page.as_posix(), **({"text": "Home"} if page == Path("index.ipynb") else {})}
        )
    return tree[""]
