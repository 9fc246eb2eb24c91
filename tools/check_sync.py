"""Fail unless every generated file is what its source gives. Works on a copy, so the checkout is never changed."""

import difflib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMPARED = ("jax_dataloader", "nbs", "README.md")
NEEDED = ("benchmarks", "tools", "pyproject.toml", "_quarto.yml")
GENERATED = ("jax_dataloader/**/*.py", "nbs/benchmarks.qmd", "README.md")
LITTER = ("__pycache__", ".ipynb_checkpoints", ".hypothesis", ".DS_Store")


def contents(root: Path) -> dict[str, list[str]]:
    paths = [path for name in COMPARED for path in [root / name, *(root / name).rglob("*")] if path.is_file()]
    return {
        path.relative_to(root).as_posix(): path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
        for path in paths
        if not set(path.relative_to(root).parts) & set(LITTER)
    }


def regenerate(copy: Path) -> None:
    for name in (*COMPARED, *NEEDED):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns(*LITTER))
        elif (ROOT / name).exists():
            shutil.copy(ROOT / name, copy)
    for pattern in GENERATED:
        for path in list(copy.glob(pattern)):
            path.unlink()
    scripts = Path(sys.executable).parent
    commands = [[str(scripts / name)] for name in ("nbdev-clean", "nbdev-export", "nbdev-readme")]
    for command in [[sys.executable, "-m", "benchmarks", "--page"], *commands]:  # The sidebar needs that page
        subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        regenerate(Path(folder))
        found, expected = contents(ROOT), contents(Path(folder))
    stale = sorted(name for name in found | expected if found.get(name) != expected.get(name))
    for name in stale:
        difference = difflib.unified_diff(found.get(name, []), expected.get(name, []), name, "regenerated", n=1)
        sys.stdout.writelines(list(difference)[:20])
    if stale:
        sys.exit(
            f"Out of step with their sources: {', '.join(stale)}\n"
            "Run `make export readme`, or `python -m benchmarks --page` for the benchmarks page."
        )
    print(f"{len(found)} sources and generated files are in step")


if __name__ == "__main__":
    main()
