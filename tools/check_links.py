"""Fail on a broken link in the rendered site or the README.

Links to other sites are not followed.
"""

import re
import sys
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.ids: set[str] = set()
        self.links: set[str] = set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name: value for name, value in attrs if value}
        self.links.update(values[name] for name in ("href", "src") if name in values)
        if "id" in values:
            self.ids.add(values["id"])


def fault(source: Path, link: str, root: Path, pages: dict[Path, Page]) -> str | None:
    """What is wrong with `link`, found in the file `source`."""
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return None
    if url.path.startswith("/"):
        return "is absolute, so it breaks wherever the site is not at the root of its host"
    target = (source.parent / unquote(url.path)).resolve() if url.path else source
    if not (target.exists() and target.is_relative_to(root)):
        return "leads nowhere"
    if url.fragment and target in pages and unquote(url.fragment) not in pages[target].ids:
        return "names an anchor that the page lacks"
    return None


def faults(site: Path, readme: Path) -> Iterator[str]:
    pages = {path: Page(path) for path in sorted(site.rglob("*.html")) if "site_libs" not in path.parts}
    for path, page in pages.items():
        for link in sorted(page.links):
            if problem := fault(path, link, site, pages):
                yield f"{path.relative_to(site)}: {link} {problem}"
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", readme.read_text(encoding="utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\(([^)\s]+)", prose):
        if problem := fault(readme, link, readme.parent, {}):
            yield f"{readme.name}: {link} {problem}"


if __name__ == "__main__":
    found = list(faults(Path(sys.argv[1]).resolve(), Path("README.md").resolve()))
    if found:
        sys.exit("\n".join(found))
    print("No broken links")
