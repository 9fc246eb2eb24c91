"""One schema: a record is encoded as it was in training, in any split and any container, typed or as text."""

import csv
import datetime
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import jax_dataloader as jdl

SAMPLES = Path(__file__).parent / "samples" / "tables"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DAY, MOMENT = datetime.date(2016, 1, 1), datetime.datetime(2024, 2, 29, 8)
DRAWS = {
    "float": lambda draw: round(draw.uniform(-1e4, 1e4), draw.randrange(1, 5)),
    "integer": lambda draw: draw.randrange(-1000, 1000),
    "flag": lambda draw: draw.random() < 0.5,
    "word": lambda draw: draw.choice(["Oslo", "São Paulo", 'a "b", c', "7th", "x"]),
    "day": lambda draw: DAY + datetime.timedelta(draw.randrange(900)),
    "moment": lambda draw: MOMENT + datetime.timedelta(seconds=draw.randrange(10**6)),
    "coded integer": lambda draw: draw.choice([36, 60, -1]),
    "coded float": lambda draw: draw.choice([0.1, 2.0, 2.5]),
    "coded flag": lambda draw: draw.random() < 0.5,
    "coded day": lambda draw: DAY + datetime.timedelta(draw.randrange(3)),
    "coded moment": lambda draw: MOMENT + datetime.timedelta(hours=draw.randrange(3)),
}
CONTAINERS = ["csv", "json", "jsonl", "parquet", "arrow", "pandas", "polars", "records"]


def held_in(container, records, path):
    path = path.with_suffix(f".{container}")
    if container == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    elif container == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif container.startswith("json"):
        values = [records] if container == "json" else records
        path.write_text("".join(json.dumps(value, default=str) + "\n" for value in values))
    else:
        frames = {"arrow": pa.Table.from_pylist, "pandas": pd.DataFrame, "polars": pl.DataFrame, "records": list}
        return frames[container](records)
    return path


def assert_same(batch, expected, note=""):
    assert batch.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(batch[key], values, strict=True, err_msg=f"{key} {note}")


@pytest.mark.parametrize("seed", range(16))
def test_any_record_in_any_container_is_encoded_as_in_training(tmp_path, seed):
    draw = random.Random(seed)
    gaps = {name: draw.choice([0, 0.2]) for name in DRAWS}
    records = [
        {"id": row} | {name: None if draw.random() < gaps[name] else make(draw) for name, make in DRAWS.items()}
        for row in range(draw.choice([30, 90]))
    ]
    options = {"categorical": [name for name in DRAWS if "coded" in name], "dates": draw.choice([None, "seconds"])}
    options["fill"] = draw.choice([None, {"float": 0.5, "integer": -1, "word": "none given", "day": DAY}])
    train = jdl.TableDataset(held_in(CONTAINERS[seed % 8], records, tmp_path / "all"), **options)
    schema = json.loads(json.dumps(train.schema, allow_nan=False, sort_keys=True))
    for container in CONTAINERS:
        for as_text in [False, True]:
            rows = draw.choices(range(len(records)), k=draw.choice([1, 1, 5, 70]))
            names = draw.sample(list(records[0]), len(records[0]))
            cell = (lambda value: "" if value is None else str(value)) if as_text else lambda value: value
            served = [{name: cell(records[row][name]) for name in names} for row in rows]
            table = jdl.TableDataset(held_in(container, served, tmp_path / "some"), schema=schema)
            assert_same(table[:], train[rows], f"from {container}, {as_text=}")
            assert table.schema == schema


def test_a_schema_of_version_1_still_gives_its_numbers():
    """The sample is never written again."""
    schema = json.loads((SAMPLES / "schema-v1.json").read_text())
    record = {"price": "$1,200.50", "rooms": "-", "city": "LIMA", "sold": "03/01/1970", "note": "NA", "open": True}
    batch = jdl.TableDataset(record, schema=schema)[:]
    expected = {"numbers": np.float32([[1200.5, 2]]), "city": np.int32([0]), "sold": np.int64([2])}
    assert_same(batch, expected | {"note": np.array(["NA"], object), "open": np.array([True])})


@pytest.fixture
def write(tmp_path):
    def write(text, name="data.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


TRAIN, TEST = "size;grade;kind\n1.234,5;A;bird\n2,5;7;cat\n3;B;dog\n", "kind;grade;size\ncat;7;2.125\n"


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    "names", ["train.csv test.csv", "train/0.csv val/0.csv", "train-00000.csv validation-00000.csv"]
)
def test_a_split_is_encoded_as_its_training_split(tmp_path, write, names, on_disk):
    _, test = map(write, [TRAIN, TEST], names.split())
    test, options = test.parent if "/" in names else test, {"chunk_size": 1 if on_disk else None, "cache_dir": tmp_path}
    table = jdl.TableDataset(test, **options)
    assert (
        "schema: from" in repr(table) and table[0] == {"size": 2125, "grade": 0, "kind": 1} and "train" in repr(table)
    )
    assert jdl.TableDataset(test, schema=False, **options)[0] == {"size": 2.125, "grade": 7, "kind": 0}
    assert jdl.TableDataset(test, ["kind"], categorical={"kind": ["x", "y", "cat"]}, **options)[0] == {"kind": 2}
    loader = jdl.CSVLoader(test, "kind", categorical_columns=["grade"], **options)
    assert [part.tolist() for part in next(loader)] == [[[2125, 0]], [1]] and loader.classes == ["bird", "cat", "dog"]


def test_a_split_may_lack_the_label(write):
    write(TRAIN, "train.csv")
    test = write("grade;size\nB;1\n", "test.csv")
    assert jdl.TableDataset(test)[0] == {"size": 1, "grade": 2}
    assert next(jdl.CSVLoader(test, None, categorical_columns=["grade"])).tolist() == [[1, 2]]


def test_load_keeps_the_schema(write):
    loader, other = jdl.CSVLoader(write(TRAIN), "kind", categorical_columns=["grade"]), write(TEST, "other.csv")
    assert loader.load(other).tolist() == [[2125, 0]] and next(loader)[1].tolist() == [1]
    with pytest.raises(ValueError, match="'fish' is not in classes"):
        loader.load(write(TEST.replace("cat", "fish"), "fish.csv"))
    assert jdl.TableDataset({"size": 4, "grade": "B"}, ["features"], schema=loader.schema)[0]["features"].tolist() == [
        4,
        2,
    ]


def test_joined_tables_give_each_name_one_id(write):
    paths = [write("city,kind\nOslo,cat\nRome,dog\n", "a.csv"), write("city,kind\nLima,dog\nRome,ant\n", "b.csv")]
    tables = [jdl.TableDataset(path, {"ids": ["city", "kind"]}) for path in paths]
    assert jdl.ConcatDataset(tables)[:]["ids"].tolist() == [[0, 0], [1, 1], [2, 1], [1, 2]]
    assert sorted(jdl.MixedDataset(tables)[:]["ids"].tolist()) == [[0, 0], [1, 1], [1, 2], [2, 1]]
    features, labels = jdl.ConcatDataset([jdl.CSVLoader(path, "kind", categorical_columns=["city"]) for path in paths])[
        :
    ]
    assert (features.ravel().tolist(), labels.tolist()) == ([0, 1, 2, 1], [0, 1, 1, 2])


def test_declared_categories_are_kept(tmp_path):
    sizes = ["small", "medium", "large"]
    frame = pd.DataFrame({"size": pd.Categorical(["large", "small"], sizes)})
    frame.to_parquet(tmp_path / "a.parquet")
    for data in [frame, tmp_path / "a.parquet", pl.DataFrame({"size": ["large", "small"]}, {"size": pl.Enum(sizes)})]:
        table = jdl.TableDataset(data)
        assert table[:]["size"].tolist() == [2, 0] and table.categories == {"size": sizes}


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["$1,200.00", "-$3.50"], {}, [1200, -3.5]),
        (["13.5%", "7%"], {}, [13.5, 7]),
        (["100.0", "2"], {}, [100, 2]),
        (["01", "12"], {"dtypes": {"a": "float32"}}, [1, 12]),
        (["01234", "1234"], {"categorical": ["a"]}, [0, 1]),
        (["EU", "NA", None], {}, [0, 1, 2]),
        (["Paris", "PARIS"], {"categorical": ["a"]}, [1, 0]),
        (["5 Jan 1970", "Feb 1, 1970"], {"dates": "days"}, [4, 31]),
        ([1.7e9, 1.7e9 + 30], {"dtypes": {"a": "int32"}}, [1.7e9, 1.7e9 + 30]),
        (["100kg", "80kg"], {}, "'100kg' is not a number.*units"),
        (["5%", "0.07"], {}, "'5%' is not a number"),
        (["$5.5", "€7.5"], {}, "one sign"),
        ([1.7e9, 1.7e9 + 30], {}, "equal as float32"),
    ],
)
@pytest.mark.parametrize("container", ["csv", "json", "parquet"])
def test_values_are_kept_apart_or_refused(tmp_path, container, cells, options, expected):
    data = held_in(container, [{"a": cell, "b": "x" * (row + 1)} for row, cell in enumerate(cells)], tmp_path / "data")
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            jdl.TableDataset(data, ["a"], **options)
    else:
        assert jdl.TableDataset(data, ["a"], **options)[:]["a"].tolist() == expected


def test_two_spellings_of_a_name_are_merged_if_one_is_listed(write):
    path = write("a,b\nParis,1\nPARIS,2\nRome,3\n")
    with pytest.raises(ValueError, match="both 'PARIS' and 'Paris'"):
        len(jdl.TableDataset(path))
    assert jdl.TableDataset(path, categorical={"a": ["Rome", "Paris"]})[:]["a"].tolist() == [1, 1, 0]


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_text_stays_as_written(tmp_path, write, chunk_size):
    sentences = ['"Stop', "NA", 'he said."', '"Why?"']
    path = write("path\tsentence\n" + "".join(f"00{row}\t{each}\n" for row, each in enumerate(sentences)), "clips.tsv")
    batch = jdl.TableDataset(path, text=["path", "sentence"], chunk_size=chunk_size, cache_dir=tmp_path)[:]
    assert batch["sentence"].tolist() == sentences and batch["path"].tolist() == ["000", "001", "002", "003"]


def test_nanoseconds_need_no_pandas():
    program = """
import sys
class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
import jax_dataloader as jdl, pyarrow as pa
table = pa.table({name: pa.array([1, 2, None], pa.timestamp("ns", "UTC")) for name in "ab"})
batch = jdl.TableDataset(table, categorical=["b"])[:]
assert batch["a"][:2].astype(int).tolist() == [1, 2] and batch["b"].tolist() == [0, 1, 2]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_manifest_feeds_the_decoders(tmp_path, write):
    Image.new("L", (4, 4), 9).save(tmp_path / "a.png")
    soundfile.write(tmp_path / "a.wav", np.full(3, 0.5), 8000)
    path = write(f"image,audio,says\n{tmp_path / 'a.png'},{tmp_path / 'a.wav'},NA\n")
    table = jdl.TableDataset(path, text=["image", "audio", "says"], header=True)
    row = table.map(jdl.decode_images(2)).map(jdl.decode_audio(8000))[0]
    assert (row["image"] == 9).all() and row["audio"].tolist() == [0.5] * 3 and row["says"] == "NA"


def test_the_last_day_that_spark_writes_is_kept(tmp_path):
    last = datetime.datetime(9999, 12, 31)
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"until": [last]}), tmp_path / "a.parquet", **options)
    assert jdl.TableDataset(tmp_path / "a.parquet")[0]["until"] == np.datetime64(last)


def test_ids_that_a_join_or_a_new_name_adds_must_fit_the_dtype():
    first, second = (
        jdl.TableDataset([{"a": f"{prefix}{n}"} for n in range(257)], categorical="a", dtypes={"a": "bfloat16"})
        for prefix in "xy"
    )
    assert first[:]["a"].astype(int).max() == 256
    with pytest.raises(ValueError, match="column 'a': bfloat16 cannot hold 514 ids"):
        jdl.ConcatDataset([first, second])
    with pytest.raises(ValueError, match="column 'a': bfloat16 cannot hold 258 ids"):
        jdl.TableDataset({"a": "new"}, schema=first.schema, unknown="extra")


def test_a_feature_may_be_called_classes(write):
    paths = [write("classes,y\nb,cat\nc,dog\n", "a.csv"), write("classes,y\na,cat\nb,dog\n", "b.csv")]
    loaders = [jdl.CSVLoader(path, "y", categorical_columns=["classes"]) for path in paths]
    assert jdl.ConcatDataset(loaders)[:][0].ravel().tolist() == [0, 1, 2, 0]
    assert jdl.CSVLoader(paths[0], None, categorical_columns=["classes", "y"]).classes is None
