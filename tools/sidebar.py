"""The site's sidebar, in learning order."""

from pathlib import Path
from typing import Any

# Section (sections within sections are joined by a slash), folder under nbs/, and pages. A `*` stands for the folder's
# pages that are named nowhere, index first and then by file name, so a new page needs no entry here.
OUTLINE = [
    ("", "", "index"),
    ("Tutorials", "tutorials", "*"),
    ("Guides", "guides", "from_pytorch from_tf_data from_grain * guarantees formats architecture contributing"),
    ("", "", "benchmarks *"),
    ("API", "api", "index"),
    ("API/Loaders", "api/loaders", "index dataloader base ../engine/options jax tables image files *"),
    ("API/Datasets", "api/datasets", "index convert arrays base frames streams combine mixed cached *"),
    ("API/Transforms", "api/transforms", "index core geometry color labels"),
    ("API/Pipelines", "api/pipeline", "index dataset"),
    ("API/Language models", "api/sharding", "index iterators configs ../text/batch ../datasets/packed * multihost"),
    ("API", "api", "memory progress display utils exceptions cli main tests core data transform"),
    ("Internals/Engine", "api/engine", "index core plan cursor state feed reader workers *"),
    ("Internals/Datasets", "api/datasets", "user columns interleave"),
    ("Internals/Tables", "api/tables", "*"),
    ("Internals/Images", "api/images", "*"),
    ("Internals/Transforms", "api/transforms", "steps *"),
    ("Internals/Text", "api/text", "*"),
    ("Internals/Pipelines", "api/pipeline", "*"),
    ("Internals/Foundations", "api", "ordering *"),
    ("Internals", "**", "*"),
]

Contents = list[dict[str, Any]]


def sidebar(notebooks: Path) -> Contents:
    """Quarto's `contents` for the pages under `notebooks`."""

    def find(folder: str, name: str) -> list[Path]:
        paths = notebooks.glob(Path(folder, f"{name}.*").as_posix())
        pages = [path.resolve().relative_to(notebooks) for path in paths if path.suffix in (".ipynb", ".qmd")]
        shown = [page for page in pages if not any(part[0] in "._" for part in page.parts)]
        return sorted(shown, key=lambda page: (page.stem != "index", page))

    places = [(section, folder, name) for section, folder, names in OUTLINE for name in names.split()]
    taken = {page for _, folder, name in places if name != "*" for page in find(folder, name)}
    sections: dict[str, Contents] = {"": []}

    def contents_of(section: str) -> Contents:
        if section not in sections:
            parent, _, title = section.rpartition("/")
            contents_of(parent).append({"section": title, "contents": sections.setdefault(section, [])})
        return sections[section]

    for section, folder, name in places:
        for page in find(folder, name):
            if name != "*" or page not in taken:
                taken.add(page)
                title = {"text": "Overview" if section else "Home"} if page.stem == "index" else {}
                contents_of(section).append({"href": page.as_posix(), **title})
    return sections[""]
