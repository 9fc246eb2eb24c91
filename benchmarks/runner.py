"""Runs races, each contestant in a fresh process, and describes the machine that they ran on."""

import contextlib
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks.race import Contestant, Race

ROOT = Path(__file__).resolve().parent.parent
NAMESAKE = Path(sys.prefix, "namesake")  # where `make bench` puts PyPI's jax-dataloader
LIBRARIES = (
    "jax jaxlib numpy pyarrow pandas pillow simplejpeg cykooz-resizer tokenizers "
    "torch tensorflow tensorflow-cpu grain datasets polars mlx-data spdl cyreal "
    "obstore webdataset litdata mosaicml-streaming h5py zarr soundfile soxr av xarray tensorflow-datasets"
)
UNSET = ("JAX_NUM_CPU_DEVICES", "PYTHONDONTWRITEBYTECODE")  # either would change what is measured
MOST_MEMORY = 6e9  # bytes for a contestant and its workers; the whole machine's use is watched, to count shared memory

Result = dict[str, Any]


class ContestantFailed(Exception):
    """A contestant's process gave no figures; the message is one line that says why."""


def wait_within_limits(process: subprocess.Popen[bytes], seconds: float) -> str:
    """Wait until the process ends or breaks a limit, and say which."""
    deadline, free = time.monotonic() + seconds, psutil.virtual_memory().available
    allowed = min(MOST_MEMORY, 0.9 * free)
    while process.poll() is None:
        if time.monotonic() > deadline:
            return f"no result in {seconds:g} s"
        if free - psutil.virtual_memory().available > allowed:
            return f"more than {allowed / 1e9:.1f} GB of memory in use"
        time.sleep(0.1)
    return f"exit status {process.returncode}"


def run_process(area: str, race: Race, contestant: Contestant | None) -> dict[str, float]:
    path = [ROOT]
    if contestant and contestant.namesake:
        if not NAMESAKE.is_dir():
            raise ContestantFailed("PyPI's jax-dataloader is not installed; `make bench` installs it")
        path.insert(0, NAMESAKE)
    with tempfile.TemporaryDirectory() as scratch:
        output, log = Path(scratch, "figures.json"), Path(scratch, "log")
        env = {name: value for name, value in os.environ.items() if name not in UNSET} | {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "JAX_PLATFORMS": "cpu",
            "JAX_DATALOADER_CACHE": str(Path(scratch, "cache")),
            "HF_DATASETS_CACHE": str(Path(scratch, "datasets")),
            "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
            "TF_CPP_MIN_LOG_LEVEL": "2",
        }
        command = [sys.executable, "-m", "benchmarks.contestant", area, race.name, str(output)]
        command += [contestant.name] if contestant else []
        with log.open("w") as sink:
            process = subprocess.Popen(command, cwd=scratch, env=env, stdout=sink, stderr=sink, process_group=0)
            try:
                status = wait_within_limits(process, race.timeout)
            finally:
                # Workers that a contestant leaves behind would slow the next one down.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        printed = log.read_text(errors="replace").strip()
        if printed and (not output.exists() or os.environ.get("BENCH_VERBOSE")):
            print(printed, file=sys.stderr)
        if not output.exists():
            raise ContestantFailed(f"{status}: {printed.splitlines()[-1][:200]}" if printed else status)
        figures: dict[str, float] = json.loads(output.read_text())
        return figures


def run_race(area: str, race: Race, only: Sequence[str] = ()) -> Result:
    """Run the contestants named in `only`, or all of them. One that fails is recorded with its error."""
    start = time.perf_counter()
    entered = [contestant for name, contestant in race.contestants.items() if not only or name in only]
    rounds: dict[str, list[dict[str, float]]] = {contestant.name: [] for contestant in entered}
    errors: dict[str, str] = {}
    try:
        if race.prepare:
            run_process(area, race, None)
    except ContestantFailed as failure:
        errors = dict.fromkeys(rounds, f"preparing the race: {failure}")
    for contestant in entered + [each for each in entered if not each.once] * (race.rounds - 1):
        try:
            if contestant.name not in errors:
                rounds[contestant.name].append(run_process(area, race, contestant))
        except ContestantFailed as failure:
            errors[contestant.name] = str(failure)
    scores = {
        name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
        for name, runs in rounds.items()
        if name not in errors
    }
    return {
        "area": area,
        "name": race.name,
        "title": race.title,
        "method": " ".join(race.method.split()),
        "rounds": race.rounds,
        "once": [each.name for each in entered if each.once],
        "date": datetime.now(UTC).date().isoformat(),
        "seconds": round(time.perf_counter() - start, 1),
        "figures": [asdict(figure) for figure in race.figures],
        "contestants": [
            {"name": each.name, "role": each.role, "scores": scores.get(each.name, {}), "error": errors.get(each.name)}
            for each in entered
        ],
        "bound": race.charted_bound(),
        "targets": [asdict(verdict) for verdict in race.judge(scores)],
    }


def describe_machine() -> Result:
    versions = {"Python": platform.python_version()}
    for name in LIBRARIES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    for found in metadata.distributions(name="jax-dataloader", path=[str(NAMESAKE)]):
        versions["jax-dataloader (PyPI)"] = found.version
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }
