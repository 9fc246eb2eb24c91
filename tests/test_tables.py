"""The table loaders on messy, split and damaged files, in memory and through the disk cache."""

import datetime
import decimal
import gzip
import io
import json
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import raises

import jax_dataloader as jdl
from jax_dataloader.storage.diskcache import entry_folders

# Converts a file, and stops for good once the first rows are on disk.
STALLS = """
import sys, time
import jax_dataloader as jdl
from jax_dataloader.storage.diskcache import Writer

append = Writer.append

def append_and_stall(*arguments):
    append(*arguments)
    print("writing", flush=True)
    time.sleep(60)

Writer.append = append_and_stall
len(jdl.CSVLoader(sys.argv[1], "y", chunk_size=10, cache_dir=sys.argv[2]))
"""


def test_a_kill_during_conversion_is_followed_by_a_clean_one(tmp_path):
    path, cache = tmp_path / "data.csv", tmp_path / "cache"
    path.write_text("x,y\n1.5,0\n2.5,1\n")
    with subprocess.Popen([sys.executable, "-c", STALLS, path, cache], stdout=subprocess.PIPE, text=True) as victim:
        assert victim.stdout.readline() == "writing\n"
        victim.kill()
    features, labels = jdl.CSVLoader(path, "y", chunk_size=10, cache_dir=cache).get_chunk(0, 9)
    assert (features.tolist(), labels.tolist()) == ([[1.5], [2.5]], [0, 1])
    assert [folder.suffix for folder in entry_folders(cache)] == [""]


one_key, pad = {"format": "json", "features": "x"}, " " * 100


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("jax_dataloader.tables.csv.BLOCK_SIZE", 1 << 16)


def read(*contents, format="csv", target="y", features=None, **options):
    """Read files of these contents into memory, and check that the disk cache gives the same."""
    options |= {"on_error": "skip"} if "max_errors" in options else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore" if "max_errors" in options else "error"),
    ):
        files = [Path(folder, f"{number}.{format}") for number in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        kind = {"csv": jdl.CSVLoader, "json": jdl.JSONLoader, "parquet": jdl.ParquetLoader}[format]
        columns = (features, target) if format == "json" else (target, features)
        loader, mapped = (kind(files, *columns, chunk_size=size, cache_dir=folder, **options) for size in [None, 1])
        arrays = loader.dataset.by_key
        np.testing.assert_equal((arrays, loader.schema), (mapped.dataset.by_key, mapped.schema))
        assert all(isinstance(array, np.memmap) for array in mapped.dataset.by_key.values())
        meta = {name: getattr(loader, name) for name in ["classes", "categories", "feature_names"]}
        both = arrays["features"], arrays.get("labels")
        return types.SimpleNamespace(features=both[0], labels=both[1], both=both, meta=meta, skipped=loader.skipped)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=1)
    return buffer.getvalue()


def test_however_it_is_saved_it_is_the_same_table():
    clean = "a,b c,flag,y\n1.5,2,true,cat\n-3,1234.5,false,café\n0.25,6,true,cat\n"
    european = clean.replace(",", ";").replace(".", ",")
    expected = read(clean)
    assert expected.features.tolist() == [[1.5, 2, 1], [-3, 1234.5, 0], [0.25, 6, 1]]
    for variant in [
        european,
        european.replace("1234", "1.234"),
        european.replace("1234", "1\u00a0234"),
        "sep=;\r\n" + european.replace("\n", "\r\n"),
        clean.replace("1234.5", '"1,234.5"'),
        clean.replace(",", "\t").encode("utf-16"),
        clean.replace(",", " | ").encode("utf-8-sig"),
        clean.replace(",", ", ").replace("cat", '"cat"'),
        clean.replace("b c", "b").replace(",", "   "),
        clean.replace("\n", ",\n") + ",,,,\n,,,,\n",
        clean.replace("\n", "\n\n  \n").replace("true", "TRUE").replace("false", "No"),
        clean.replace("\n", "\r").replace("é", "e\u0301").replace(",y", ", Y ").rstrip(),
        "Report, 2024,,\n,,,\n" + clean.replace("-", "\u2212"),
        "\n".join('"' + line.replace(",", '","') + '"' for line in clean.splitlines()),
        gzip.compress(clean.encode("cp1252")),
    ]:
        table = read(variant)
        np.testing.assert_equal(
            (*table.both, table.meta["classes"]), (*expected.both, ["café", "cat"]), err_msg=repr(variant)
        )


def test_labels():
    for labels, values, dtype, classes in [
        ("+1 -1", [1, -1], "int32", None),
        ("1.0 2.0", [1, 2], "float32", None),
        ("16777217 0", [16777217, 0], "int32", None),
        ("3000000000 0.5", [3e9, 0.5], "float32", None),
        ("True FALSE true", [1, 0, 1], "int32", None),
        ("yes no", [1, 0], "int32", ["no", "yes"]),
        ("b 1984 a", [2, 0, 1], "int32", ["1984", "a", "b"]),
    ]:
        table = read("x,y\n" + "".join(f"0,{label}\n" for label in labels.split()))
        assert (table.labels.tolist(), table.labels.dtype, table.meta["classes"]) == (values, dtype, classes), labels
    assert read("x,y\n0,7\n0,3.0\n", classes=[3, 5, 7], label_dtype="uint8").labels.tolist() == [2, 0]
    assert read("x,y\n0,10\n0,9\n0,K\n", categorical_columns=["y"]).meta["classes"] == ["10", "9", "K"]
    assert read(f"x,y\n{2**62 + 1},{2**62 + 3}\n", dtype="int64", label_dtype="int64").both == (2**62 + 1, 2**62 + 3)


def test_gaps_are_nan_and_an_unnamed_first_column_is_an_index():
    np.testing.assert_equal(read("a,b,c,y\n,1,NA,0\n1,2,3,0\n").features, [[np.nan, 1, np.nan], [1, 2, 3]])
    assert read(",a,y\n0,5,1\n").features.tolist() == [[5]]
    assert read(",a,y\n7,5,1\n", features=[0, "a"]).features.tolist() == [[7, 5]]


def test_categories_among_features():
    table = read("c,x,y\nb,,0\n,2,0\na,3,0\n", categorical_columns="c", fill_value=-1, dtype="int8")
    assert table.features.tolist() == [[1, -1], [-1, 2], [0, 3]] and table.meta["categories"] == {"c": ["a", "b"]}
    assert read("c,y\nb,0\n", categorical_columns={"c": ["a", "b"]}, dtype="bfloat16").features.tolist() == [[1]]


def test_errors():
    for text, options, message in [
        ("x,y\n1,0\n2,\n", {}, "line 3, column 'y': the label is empty"),
        ("x,y\n1,0\n2,NA\n", {}, "line 3, column 'y': the label is missing"),
        ("x,y\n1,0\n2,0x10\n", {}, "line 3, column 'y': '0x10' is not a number"),
        ("x,y\n1,3000000000\n", {}, "does not fit int32"),
        ("x,y\n1,2.5\n", {"label_dtype": "int32"}, "2.5 does not fit int32"),
        ("x,y\n1,c\n", {"classes": ["a", "b"]}, "'c' is not in classes: 'a', 'b'"),
        ("x,y\nParis,0\n", {}, "column 'x'.*categorical_columns"),
        ("x,y\n7,0\nNo,0\n", {}, "line 3, column 'x': 'No' is not a number"),
        ("x,y\n1e300,0\n", {}, "column 'x'.*does not fit float32"),
        ("x,y\n1e999,0\n", {"dtype": "float64"}, "too large"),
        ("x,y\n300,0\n", {"dtype": "uint8"}, "does not fit uint8"),
        ("x,y\n,0\n", {"dtype": "int32"}, "fill_value="),
        ("x;y\n1,234;0\n", {}, "decimal=',' to read it as 1.234, or thousands=',' to read it as 1234"),
        ("x;y\n1;1,234\n", {}, "column 'y'.*decimal=','"),
        ("x;y\n1,5;0\n2,5;0\n1.234;0\n", {}, "line 4.*thousands='.'"),
        ("x,y\n1,2\n1,5,2\n3,4\n", {}, "line 3: the table has 2 columns, but '1,5,2' has 3"),
        ("x,y\n", {}, "no rows"),
        ("x,y\n0,male\n0,NA\n0,female\n", {}, "line 3, column 'y': the label is missing: 'NA'.*classes="),
        ("x,y\n0,Cat\n0,cat\n", {}, "line 2, column 'y'.*both 'Cat' and 'cat'.*classes="),
        ("x,y\n16777216,0\n16777217,1\n", {}, "line 3, column 'x'.*equal as float32.*dtype="),
        ("x,y\n01234,0\n1234,1\n", {}, "line 2, column 'x'.*codes.*categorical_columns="),
        ("x,y\na,1\n", {"max_errors": 5}, "no rows of data that can be read"),
        ("x,y\n" + "a,1\n" * 6, {"max_errors": 5}, "line 2.*max_errors=5"),
        ("x,y\n" + "".join(f"c{n},1\n" for n in range(300)), {"categorical_columns": [0], "dtype": "uint8"}, "300 ids"),
        ("x," * 100_001 + "y\n", {}, "limit is 100,000"),
    ]:
        with raises(ValueError, match=message):
            read(text, **options)


def test_skipped_rows_add_no_class():
    table = read('x,y\n1,a\nbad,b\n3\n4,"c\n5,\n6,d\n', max_errors=4)
    assert table.features.tolist() == [[1], [6]] and table.meta["classes"] == ["a", "d"]
    assert [error.line for error in table.skipped] == [3, 4, 5, 6]


def test_several_files_are_matched_by_name():
    table = read("a,b,y\n1,2,dog\n", "a,b,y\n", "Y;B;A\ncat;4;3,5\n")
    assert (table.features.tolist(), table.labels.tolist()) == ([[1, 2], [3.5, 4]], [1, 0])
    with raises(KeyError, match="1.csv has no column 'b'"):
        read("a,b,y\n1,2,0\n", "a,y\n1,0\n")
    with raises(ValueError, match="it has 'c'"):
        read("a,y\n1,0\n", "a,c,y\n1,2,0\n")


def test_files_share_the_marks_that_some_show():
    shown, open_to_doubt = "a;y\n1.234,5;0\n", "a;y\n1.234;1\n"
    assert read(shown, open_to_doubt).features.tolist() == [[1234.5], [1234]]
    assert read(open_to_doubt, shown).features.tolist() == [[1234], [1234.5]]
    assert read(shown, "a,y\n1.125,1\n").features.tolist() == [[1234.5], [1.125]]
    with raises(ValueError, match="2.csv: '1.234'.*decimal="):
        read(shown, "a;y\n1.5;0\n", open_to_doubt)


def test_one_column():
    assert read("my value\n1 000\n2 000\n", target=None).features.tolist() == [[1000], [2000]]
    with raises(ValueError, match="line 3: the row is blank.*fill_value=.*on_error='skip'"):
        read(gaps := "x\n1\n\n2\n \n3\n\n\n", target=None)
    assert read(gaps, target=None, fill_value=0).features.ravel().tolist() == [1, 0, 2, 0, 3]
    assert read(gaps, target=None, max_errors=2).features.ravel().tolist() == [1, 2, 3]
    assert len(read('x\n"a\n\nb"\nc\n', target=None, categorical_columns="x").features) == 2


def test_what_comes_late_counts(small_pieces):
    many = "x,y\n" + "1,2\n" * 50_000
    table = read(many + "2.5,2.5\n")
    assert (table.features[-1, 0], table.labels[-1], table.labels.dtype) == (2.5, 2.5, "float32")
    for row, column in [("A,2", "x"), ("1,A", "y")]:
        with raises(ValueError, match=f"0.csv, line 50002, column '{column}': 'A' is not a number"):
            read(many + row)
    assert read("x,y\n" + f"1,7{pad}\n" * 1000 + "1,cat\n" * 1500).meta["classes"] == ["7", "cat"]
    with raises(ValueError, match="line 2, column 'y': 'cat' is not a number"):
        read("x,y\n" + f"1,cat{pad}\n" * 1000 + "1,7\n" * 1500)


def test_quoted_rows_span_pieces(small_pieces):
    quoted = "x,y\n" + "".join(f'{row},"a\n{pad}\n""b"""\n' for row in range(2000))
    table = read(quoted)
    assert table.features[:, 0].tolist() == list(range(2000)) and table.meta["classes"] == [f'a\n{pad}\n"b"']
    for after in ["", '2,"closed"\n', f"2,a{pad}\n" * 200_000]:
        with raises(ValueError, match="line 6002: a quote is never closed"):
            read(quoted + '1,"open\n' + after)
    table = read('x,y\n1,"open\n' + f"2,a{pad}\n" * 3000, max_errors=1)
    assert len(table.features) == 3000 and table.skipped[0].line == 2


def test_json_rows_in_any_order():
    records = [{"x": None, "y": 1, "pad": pad}] * 20_000 + [{"x": [[1, 2], [3, None]], "y": 0.5}]
    forward, backward = read(lines(records), **one_key), read(lines(records[::-1]), **one_key)
    np.testing.assert_equal(forward.both, (backward.features[::-1], backward.labels[::-1]))
    np.testing.assert_equal(forward.features[-2:], [np.full((2, 2), np.nan), [[1, 2], [3, np.nan]]])


def test_json_values():
    records = [{"a": 1, "y": [0, 1]}, {"y": [1, 0], "b": [True, "2.5"], "a": float("nan")}]
    for text in [lines(records), json.dumps(records, indent=1)]:
        table = read(text.replace("true", "4"), format="json", fill_value=9)
        assert table.features.tolist() == [[1, 9, 9], [9, 4, 2.5]] and table.labels.tolist() == [[0, 1], [1, 0]]
        assert table.meta["feature_names"] == ["a", "b[0]", "b[1]"]
    assert read(lines([{"x": [2**62 + 1], "y": 0}] * 2), dtype="int64", **one_key).features[0, 0] == 2**62 + 1
    for labels, kept in [
        (["a", float("nan"), "b"], [0, 1]),
        ([3, float("nan"), 4], [3, 4]),
        ([True, None, False], [1, 0]),
    ]:
        table = read(lines({"x": 1, "y": label} for label in labels), max_errors=1, **one_key)
        assert (table.labels.tolist(), table.labels.dtype, table.skipped[0].line) == (kept, "int32", 2)
    for last, message in [
        ('{"x": [1], "y": 0}', "line 3, column 'x': its list has length 1, but other rows have 2"),
        ('{"x": [1, "a"], "y": 0}', "line 3, column 'x': 'a' is not a number"),
        ('{"x": [1, 1e999], "y": 0}', "line 3, column 'x'.*too large"),
        ('{"x": [1, 2]}', "line 3, column 'y': the label is empty"),
    ]:
        text = lines([{"x": [1, 2], "y": 0}] * 2) + last
        with raises(ValueError, match=message):
            read(text, **one_key)
        assert read(text, max_errors=1, **one_key).features.shape == (2, 2)


def test_json_labels():
    for labels, classes in [
        (["01", "1", "001"], ["001", "01", "1"]),
        (["1", "2", "x"], ["1", "2", "x"]),
        ([1, "2"], None),
    ]:
        for text in [
            json.dumps({"x": [0] * len(labels), "y": labels}),
            lines({"x": 0, "y": label} for label in labels),
        ]:
            table = read(text, **one_key)
            assert table.meta["classes"] == classes
            assert table.labels.tolist() == (list(map(classes.index, labels)) if classes else [1, 2])

    assert read('{"x": [[5, true], [7, false]], "y": [0, 1]}', **one_key).features.tolist() == [[5, 1], [7, 0]]


def test_empty_json_files():
    shard = lines([{"x": 1, "y": 0}] * 2)
    table = read("", shard, "\n", shard, **one_key)
    assert len(table.features) == 4
    with raises(ValueError, match="0.json.*empty"):
        read("", "", **one_key)


def test_parquet():
    table = read(
        parquet(
            half=np.array([1.5, 2], np.float16),
            flag=[True, None],
            money=[decimal.Decimal("1.25"), None],
            pair=pa.array([[1, 2], [3, 4]], pa.list_(pa.uint8(), 2)),
            day=[datetime.date(2024, 1, 2), datetime.date(2023, 1, 1)],
            y=pa.array(["20", "10"]).dictionary_encode(),
        ),
        format="parquet",
        categorical_columns=["day"],
        fill_value=-1,
    )
    assert table.features.tolist() == [[1.5, 1, 1.25, 1, 2, 1], [2, -1, -1, 3, 4, 0]]
    assert (table.labels.tolist(), table.meta["classes"]) == ([1, 0], ["10", "20"])
    for columns, message in [
        ({"x": [1, 2], "y": [0, float("nan")]}, "row 1, column 'y': the label is empty"),
        ({"x": [datetime.datetime(2024, 1, 2)], "y": [0]}, "column 'x'.*is not a number"),
        ({"x": [{"a": 1}], "y": [0]}, "column 'x'.*is an object"),
        ({"x": [b"\xff"], "y": [0]}, "column 'x'"),
        ({"x": pa.array([], pa.int8()), "y": pa.array([], pa.int8())}, "no rows"),
    ]:
        with raises(ValueError, match=message):
            read(parquet(**columns), format="parquet")


def test_typed_formats_keep_text_as_stored():
    words = ["the", " the", "the ", "e\u0301", "A-", "-1", "1"]
    for table in [
        read(parquet(x=[0] * 7, y=words), format="parquet"),
        read(lines({"x": 0, "y": word} for word in words), **one_key),
    ]:
        assert table.meta["classes"] == sorted(words)
    assert read(parquet(x=[0], y=[" a"]), format="parquet", classes=["a", " a"]).labels.tolist() == [1]
    assert read(f"x,y\n0,{2**62 + 1}\n", classes=[2**62, 2**62 + 1]).labels.tolist() == [1]


def test_tensors_differ_between_files():
    def tensor(shape, permutation=None):
        kind = pa.fixed_shape_tensor(pa.int64(), shape, permutation=permutation)
        return pa.ExtensionArray.from_storage(kind, pa.array([range(6)], pa.list_(pa.int64(), 6)))

    with raises(ValueError, match="1.parquet, row 0, column 'x': its list has length 3, but other rows have 2"):
        read(parquet(x=tensor([2, 3]), y=[0]), parquet(x=tensor([3, 2]), y=[0]), format="parquet")
    table = read(parquet(x=tensor([3, 2]), y=[0]), parquet(x=tensor([2, 3], [1, 0]), y=[0]), format="parquet")
    assert table.features.tolist() == [[0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5]]


def test_maps_are_refused():
    pairs = pa.map_(pa.string(), pa.int8())
    for column in [pa.array([[("a", 1)]], pairs), pa.array([[[("a", 1)]]], pa.list_(pairs))]:
        with raises(ValueError, match="column 'm'"):
            read(parquet(m=column, y=[0]), format="parquet")


def test_a_footer_that_counts_no_rows():
    # A footer that counts no rows. The count is the Thrift field before the list of three row groups.
    sound = parquet(x=[1, 2, 3], y=[0, 1, 0])
    damaged = sound.replace(b"\x16\x06\x19\x3c", b"\x16\x00\x19\x3c")
    assert pq.read_metadata(io.BytesIO(damaged)).num_rows == 0
    assert read(damaged, format="parquet").features.tolist() == [[1], [2], [3]]


def test_bombs():
    for format, start, filler in [
        ("json", b'{"x": [', b"0,"),
        ("json", b"[\n", b"{},\n"),
        ("parquet", b"PAR1", b"\0\0"),
    ]:
        bomb = gzip.compress(start) + gzip.compress(filler * (1 << 20)) * 100
        with raises(ValueError, match=f"0.{format}: it expands beyond the limit of .* MB"):
            read(bomb, format=format)
