"""`TableDataset` gives one result for every format, wherever a table lies and however it is cut into pieces."""

import datetime
import decimal
import json
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader.tables import csv
from jax_dataloader.tables import json as json_reader
from tools.shard_server import ShardServer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COLUMNS = {
    "x": [1.5, None, -2.25, 4.0],
    "n": [3, 1, None, 2],
    "id": [2**62 + 1, 2**62 + 3, 9, 10],
    "flag": [True, False, True, True],
    "city": ["Oslo", "Lima", None, "Oslo"],
    "day": [datetime.date(2024, 2, day) for day in [1, 2, 3, 29]],
}
FILL = {"x": 0, "n": -1, "city": "nowhere"}
EXPECTED = {
    "x": np.float32([1.5, 0, -2.25, 4]),
    "n": np.int64([3, 1, -1, 2]),
    "id": np.int64(COLUMNS["id"]),
    "flag": np.array(COLUMNS["flag"]),
    "city": np.int32([1, 0, 2, 1]),
    "day": np.array(COLUMNS["day"], "M8[D]"),
}


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(batch[key], values, strict=True, err_msg=key)


@pytest.fixture
def write(tmp_path):
    def write(text, name="data.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture
def small_pieces(monkeypatch):
    """Cuts text files at every few kilobytes."""
    monkeypatch.setattr(csv, "BLOCK_SIZE", 1)
    monkeypatch.setattr(json_reader, "BLOCK_SIZE", 1 << 16)


@pytest.fixture(params=["csv", "mapped", "parquet", "jsonl", "json", "arrow", "pandas", "polars", "records"])
def table(request, tmp_path):
    """`COLUMNS` in each form, and the keywords that go with it."""
    frame, form = pl.DataFrame(COLUMNS), request.param
    frames = {
        "arrow": pa.table(COLUMNS),
        "polars": frame,
        "records": frame.to_dicts(),
        "pandas": pa.table(COLUMNS).to_pandas().astype({"n": "Int64"}),
    }
    if form in frames:
        return frames[form], {}
    path = tmp_path / f"data.{form}"
    writers = {"parquet": frame.write_parquet, "jsonl": frame.write_ndjson, "json": frame.write_json}
    writers.get(form, frame.write_csv)(path)
    return path, {"chunk_size": 2, "cache_dir": tmp_path} if form == "mapped" else {}


def test_every_form_gives_the_same_fields(table):
    data, keywords = table
    dataset = jdl.TableDataset(data, fill=FILL, **keywords)
    assert_same(dataset[:], EXPECTED)
    assert dataset.categories == {"city": ["Lima", "Oslo", "nowhere"]}
    assert_same(pickle.loads(pickle.dumps(dataset.select("id")))[:], {"id": EXPECTED["id"]})


def test_every_form_has_the_same_gaps_stacks_and_numbered_categories(table):
    data, keywords = table
    fields = {"numbers": ["n", "x", "flag"], "ids": ["id", "city", "n"], "when": "day"}
    with pytest.raises(ValueError, match="column 'id'.*it holds numbers|column 'city': it holds categories"):
        jdl.TableDataset(data, fields, **keywords)
    fields |= {"ids": ["id", "city"]}
    dataset = jdl.TableDataset(data, fields, categorical=["id"], dates="days", **keywords)
    expected = {
        "numbers": np.float32([[3, 1.5, 1], [1, np.nan, 0], [np.nan, -2.25, 1], [2, 4, 1]]),
        "ids": np.int32([[2, 1], [3, 0], [0, 2], [1, 1]]),
        "when": EXPECTED["day"].astype(np.int64),
    }
    assert_same(dataset[:], expected)
    saved = json.loads(json.dumps(dataset.categories))
    assert saved == {"id": [9, 10, 2**62 + 1, 2**62 + 3], "city": ["Lima", "Oslo", None]}
    assert_same(jdl.TableDataset(data, fields, categorical=saved, dates="D", **keywords)[:], expected)


def test_every_form_reads_a_column_that_no_field_has(table):
    data, keywords = table
    dataset = jdl.TableDataset(data, {"flags": ["flag"]}, fill=FILL, dtypes={"flags": "int8"}, **keywords)
    assert dataset[:]["flags"].dtype == np.int8 and dataset.column("flags").shape == (4, 1)
    assert_same(
        {name: dataset.column(name) for name in ["id", "city"]}, {name: EXPECTED[name] for name in ["id", "city"]}
    )
    with pytest.raises(KeyError, match="'citty'.*Did you mean 'city'"):
        dataset.column("citty")


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        ("a,b\n1,2\n3,oops\n", {}, "data.csv, line 3, column 'b': 'oops' is not a number.*categorical="),
        ("a,b\n1,x\n", {"fields": {"all": ["a", "b"]}}, "data.csv, column 'b': it holds categories"),
        ("a,b\n1,2024-01-01\n", {"fields": {"all": ["a", "b"]}}, "column 'b': it holds dates"),
        ("a\n1\n300\n", {"dtypes": {"a": "uint8"}}, "line 3, column 'a': 300 does not fit uint8"),
        ("a\n1\n2.5\n", {"dtypes": {"a": "int32"}}, "line 3, column 'a': 2.5 does not fit int32"),
        ("a\nx\ny\n", {"dtypes": {"a": "float32"}}, "line 2, column 'a': 'x' is not a number"),
        ("a,b\n1,2\n,3\n", {"dtypes": {"a": "int32"}}, "line 3, column 'a'.*fill="),
        ("a,b\n1,2\n,3\n", {"dtypes": {"a": "uint8"}, "fill": -1}, "line 3, column 'a'.*does not fit uint8"),
        ("a,b\n1,2\n,3\n", {"fill": {"a": "none"}}, "line 3, column 'a'.*is not a number"),
        ("a,b\n16777217,2\n,3\n", {}, "line 2, column 'a': 16777217 would be rounded"),
        ("a,b\n16777217,2.5\n", {"fields": {"all": ["a", "b"]}}, "line 2, column 'a'.*would be rounded"),
        (f"a\n1\n{2**64}\n", {}, "line 3, column 'a'.*does not fit uint64"),
        ("a\n1.5\n1e300\n", {}, "line 3, column 'a'.*does not fit float32"),
        ("a\n1.5\nNA\n", {"missing": ["?"]}, "line 3, column 'a': 'NA' is not a number"),
        ("a\n5\n7\ntrue\n", {}, "line 4, column 'a': 'true' is not a number"),
        ("a\n2024-01-01\n2024-02-30\n", {}, "line 3, column 'a'.*is not a date"),
        ("a\n2024-01-01T08:00\n2024-01-01T08:00Z\n", {}, "line 2, column 'a'.*time zone"),
        ("a\n2024-01-01T08:00\n", {"dtypes": {"a": "datetime64[D]"}}, "line 2, column 'a'.*does not fit"),
        ("a\n2024-01-01\n", {"dtypes": {"a": "int32"}}, "column 'a'.*dates="),
        ("a,b\nx,1\n,2\n", {"categorical": {"a": ["x"]}}, "line 3, column 'a': a missing value is not in"),
        ("a\n1\n", {"dates": "years"}, "dates must be"),
        ("a\n1\n", {"format": "parquet", "delimiter": ";"}, "delimiter does not apply"),
    ],
)
def test_bad_input_is_named(write, text, keywords, message):
    with pytest.raises(ValueError, match=message):
        len(jdl.TableDataset(write(text), **keywords))


@pytest.mark.parametrize(
    "keywords",
    [
        {"fields": ["citty"]},
        {"categorical": ["citty"]},
        {"categorical": {"citty": ["a"]}},
        {"fill": {"citty": "a"}},
        {"dtypes": {"citty": "int8"}},
    ],
)
def test_a_misspelt_name_is_refused(write, keywords):
    with pytest.raises(KeyError, match="'citty'.*'city'"):
        len(jdl.TableDataset(write("city\na\n"), **keywords))


def test_categories_may_name_a_column_that_a_split_lacks(write):
    dataset = jdl.TableDataset(write("city\nb\n"), categorical={"city": ["a", "b"], "species": ["x"]})
    assert dataset[0]["city"] == 1 and dataset.categories == {"city": ["a", "b"]}


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("name", ["data.csv", "data.jsonl"])
def test_what_comes_late_counts_as_much_as_what_comes_first(tmp_path, small_pieces, name, on_disk):
    count = 2400
    columns = {
        "fraction": [1] * count + [2.5],
        "gap": [7] * count + [None],
        "huge": [1] * count + [2**63 + 1],
        "sparse": [None] * count + ["a"],
        "flag": [None] * count + [True],
        "code": ["007"] * (count // 2 - 1) + ["x"] * (count // 2 + 2),
        "when": ["2024-01-01"] * count + ["2024-01-01T08:00:00"],
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    keywords = {"chunk_size": 1, "cache_dir": tmp_path} if on_disk else {}
    for order in [1, -1]:
        lines = [
            ",".join(columns),
            *(",".join("" if cell is None else str(cell) for cell in row.values()) for row in rows[::order]),
        ]
        (tmp_path / name).write_text("\n".join(lines if name.endswith("csv") else map(json.dumps, rows[::order])))
        dataset = jdl.TableDataset(tmp_path / name, list(columns), fill={"sparse": "b", "flag": False}, **keywords)
        expected = {
            "fraction": np.float32([1, 2.5]),
            "gap": np.float32([7, np.nan]),
            "huge": np.uint64([1, 2**63 + 1]),
            "sparse": np.int32([1, 0]),
            "flag": np.array([False, True]),
            "code": np.int32([0, 1]),
            "when": np.array(["2024-01-01", "2024-01-01T08"], "M8[us]"),
        }
        assert_same(dataset[[0, -1][::order]], expected)
        assert dataset.categories["code"] == ["007", "x"]


def test_stored_types(tmp_path):
    tensors = np.arange(12).reshape(2, 2, 3).transpose(0, 2, 1)
    columns = {
        "small": pa.array([1, 2], pa.int8()),
        "money": [decimal.Decimal("1.25"), decimal.Decimal("2")],
        "tensor": pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(pa.int64(), [2, 3], permutation=[1, 0]),
            pa.array([range(6), range(6, 12)], pa.list_(pa.int64(), 6)),
        ),
        "u": [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]],
        "word": pa.array([" a", "NA"]).dictionary_encode(),
        "digits": ["10", "9"],
        "wait": pa.array([90, 30], pa.duration("s")),
        "zoned": pa.array([0, 1000], pa.timestamp("ms", "Asia/Tokyo")),
    }
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    expected = {
        "small": np.int8([1, 2]),
        "money": np.float32([1.25, 2]),
        "tensor": tensors,
        "u": np.float32(columns["u"]),
        "word": np.int32([0, 1]),
        "digits": np.int32([0, 1]),
        "wait": np.array([90, 30], "m8[s]"),
        "zoned": np.array([0, 1000], "M8[ms]"),
    }
    for data in [pa.table(columns), tmp_path / "data.parquet"]:
        assert_same((dataset := jdl.TableDataset(data))[:], expected)
        assert dataset.categories == {"word": [" a", "NA"], "digits": ["10", "9"]}
        twice = jdl.TableDataset(data, {"uu": ["u", "u"], "wait": "wait"}, dates="minutes")
        assert_same(twice[:], {"uu": np.stack([expected["u"]] * 2, -1), "wait": np.array([1.5, 0.5])})
        assert twice.column("u").tolist() == columns["u"]


def test_times_in_other_units_are_converted(tmp_path):
    for unit, count in [("s", 5), ("ms", 5500)]:
        pq.write_table(pa.table({"wait": pa.array([count], pa.duration(unit))}), tmp_path / f"{unit}.parquet")
    assert jdl.TableDataset(tmp_path, dates="seconds")[:]["wait"].tolist() == [5.5, 5]
    assert_same(jdl.TableDataset(tmp_path)[:], {"wait": np.array([5500, 5000], "m8[ms]")})


def test_select_leaves_other_columns_unread_and_keeps_skipped_rows_out(write):
    path = write("a,b,c\n1,1,5\n2,oops,6\n3,3,7\n")
    assert jdl.TableDataset(path).select("a")[:]["a"].tolist() == [1, 2, 3]
    with pytest.raises(KeyError, match="no field 'b'"):
        jdl.TableDataset(path).select("a").select("b")
    assert jdl.TableDataset(path, on_error="skip").select("a")[:]["a"].tolist() == [1, 3]
    dataset = jdl.TableDataset(path, ["b"], on_error="skip")
    assert dataset.column("c").tolist() == [5, 7] and dataset.skipped[0].line == 3
    with pytest.warns(UserWarning, match="left out"):
        assert jdl.DataLoader(dataset).skipped[0].line == 3


def test_a_pandas_frame_is_read_as_it_was_given():
    frame = pd.DataFrame(
        {"a": [1, 2], "mixed": [1, "x"], "size": pd.Categorical(["s", "m"])}, pd.Index([5, 6], name="row")
    )
    dataset = jdl.TableDataset(frame)
    frame["a"] = 0
    with pytest.raises(ValueError, match="column 'mixed'"):
        len(dataset)
    chosen = dataset.select("a", "size")
    assert_same(chosen[:], {"a": np.int64([1, 2]), "size": np.int32([1, 0])})
    assert chosen.column("row").tolist() == [5, 6]


def test_hive_folders(tmp_path):
    columns = {"x": [0.5, 1.5, 2.5], "year": [2024, 2023, 2024], "country": ["NA", "a/b", None]}
    pq.write_to_dataset(pa.table(columns), tmp_path / "lr=1" / "sales", ["year", "country"])
    for data in [tmp_path / "lr=1" / "sales", tmp_path / "lr=1/sales/**/*.parquet"]:
        dataset = jdl.TableDataset(data, fill="none")
        assert_same(
            dataset[:],
            {"x": np.float32([1.5, 0.5, 2.5]), "year": np.int64([2023, 2024, 2024]), "country": np.int32([1, 0, 2])},
        )
        assert dataset.categories == {"country": ["NA", "a/b", "none"]}
        assert jdl.TableDataset(data, ["year"])[:]["year"].tolist() == [2023, 2024, 2024]


def test_a_url_gives_the_same_rows_and_state_and_keeps_its_secret(tmp_path, write):
    path, server = write("x,y\n" + "".join(f"{row},{row % 2}\n" for row in range(9))), ShardServer(tmp_path)
    write("x,y\n1,0\n2,0\noops,1\n", "bad.csv")
    try:
        local, remote = (
            jdl.CSVLoader(data, "y", batch_size=4, cache_dir=tmp_path)
            for data in [path, f"{server.url}/data.csv?key=secret"]
        )
        next(local)
        remote.set_state(local.get_state())
        assert next(remote)[0].tolist() == next(local)[0].tolist()
        assert_same(jdl.TableDataset(f"{server.url}/data.csv", cache_dir=tmp_path)[:], jdl.TableDataset(path)[:])
        with pytest.raises(ValueError, match=f"{server.url}/bad.csv, line 4, column 'x'"):
            jdl.TableDataset(f"{server.url}/bad.csv?key=secret", ["x"], cache_dir=tmp_path)
    finally:
        server.close()


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_whole_job(tmp_path, write, on_disk):
    path = write("a,b,kind\n" + "".join(f"{row},5,{'rare' if row % 10 == 0 else 'common'}\n" for row in range(200)))
    keywords = {"chunk_size": 1, "cache_dir": tmp_path} if on_disk else {}
    dataset = jdl.TableDataset(path, {"x": ["a", "b"], "label": "kind"}, **keywords)
    train, _ = jdl.random_split(dataset, [0.8, 0.2], seed=0, stratify=dataset.column("kind"))
    scaled = train.map(jdl.standardize(jdl.statistics(train), ["x"]))
    np.testing.assert_allclose([scaled[:]["x"].mean(0), scaled[:]["x"].std(0)], [[0, 0], [1, 0]], atol=1e-6)
    jdl.test_source(dataset)
    jdl.test_source(scaled)
    options = {"batch_size": 32, "weights": "balanced", "seed": 0}
    batches = list(jdl.DataLoader(scaled, **options))
    assert 60 < (rare := sum(batch["label"].sum() for batch in batches)) < 100
    assert (
        jdl.DataLoader(scaled, **options).scan(lambda total, batch: (total + batch["label"].sum(), None), 0)[0] == rare
    )
    if on_disk:
        with jdl.DataLoader(scaled, num_workers=1, worker_type="process", **options) as loader:
            jax.tree.map(np.testing.assert_array_equal, list(loader), batches)


def test_a_table_that_outgrows_the_memory_is_parsed_once(tmp_path, write, monkeypatch):
    path = write("a\n" + "1.5\n" * 100)
    monkeypatch.setattr("jax_dataloader.tables.table.get_available_memory", lambda: 100)
    first = jdl.TableDataset(path, cache_dir=tmp_path)[:]
    monkeypatch.delattr(csv.CSVReader, "_parse")
    assert_same(jdl.TableDataset(path, cache_dir=tmp_path)[:], first)


def test_a_null_among_permuted_tensors():
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 2], permutation=[1, 0])
    stored = pa.array([[9] * 4, None, [0, 1, 2, 3], None, [4, 5, 6, 7]], kind.storage_type)
    table = jdl.TableDataset(pa.table({"t": pa.ExtensionArray.from_storage(kind, stored)[1:]}), fill=-1)
    assert table[:]["t"].reshape(4, 4).tolist() == [[-1] * 4, [0, 2, 1, 3], [-1] * 4, [4, 6, 5, 7]]


def test_a_missing_label_is_no_class(write):
    path = write("x,label\n1,cat\n2,NA\n3,dog\n")
    with pytest.raises(ValueError, match=r"column 'label'.*labels are missing.*missing=\[\].*fill="):
        len(jdl.TableDataset(path))
    for options, names in [
        ({"missing": []}, ["NA", "cat", "dog"]),
        ({"fill": "other"}, ["cat", "dog", "other"]),
        ({"categorical": {"label": ["cat", "dog", None]}}, ["cat", "dog", None]),
    ]:
        assert jdl.TableDataset(path, **options).categories == {"label": names}
