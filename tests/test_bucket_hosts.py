"""Buckets and host fields on 1, 2 and 4 real `jax.distributed` processes, which run buckets_program.py."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

CASES, SAVED_AT = ["mapped", "weighted", "parquet", "mix"], 5


def run_cluster(folder, hosts):
    """What each of `hosts` processes reported."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("buckets_program.py"), folder, str(port), str(hosts)]
    env, processes = os.environ | {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}, []
    with (folder / "log").open("w") as log:
        try:
            for index in range(hosts):
                streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
                processes.append(subprocess.Popen([*command, str(index)], env=env, **streams))
            assert not any(process.wait(timeout=400) for process in processes), (folder / "log").read_text()[-4000:]
        finally:
            for process in processes:
                process.kill()
                process.communicate()
    return [json.loads((folder / f"{hosts}-{index}.json").read_text()) for index in range(hosts)]


def joined(reports, case, key):
    """Global batches, as `[step][field]`, from the rows of all hosts."""
    steps = zip(*(report[case][key] for report in reports), strict=True)
    return [[sum(parts, []) for parts in zip(*step, strict=True)] for step in steps]


def test_any_hosts_get_the_same_batches(tmp_path):
    table = pa.table({"row": range(80), "tokens": [[row] * (1 + row * 7 % 30) for row in range(80)]})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=10)
    one, four, two = (run_cluster(tmp_path, hosts) for hosts in [1, 4, 2])

    for case in CASES:
        expected = joined(one, case, "steps")
        assert len(expected) == SAVED_AT + one[0][case]["len"]
        assert joined(four, case, "steps") == joined(two, case, "steps") == expected
        assert joined(two, case, "resumed") == expected[SAVED_AT:]
        for key in ["state", "len", "shapes"]:
            assert all(report[case][key] == one[0][case][key] for report in four + two)

    epoch = joined(four, "parquet", "steps")[:-SAVED_AT]
    assert sorted(row for rows, *_, mask in epoch for row, real in zip(rows, mask, strict=True) if real) == [*range(80)]
    assert all("disagree on shapes" in report["other widths"] for report in four + two)

    # Each prediction comes once, beside its id. Along a model axis, both hosts that hold a row have it.
    right = sorted([f"q{row}", row * (1 + row * 7 % 30)] for row in range(45))
    for case in ["buckets", "padded", "model axis", "by field"]:
        for reports in [one, two, four]:
            found = [report["predictions"][case] for report in reports]
            if reports is four and case in ("model axis", "by field"):
                assert found[::2] == found[1::2]
                found = found[::2]
            assert sorted(sum(found, [])) == right
