"""The value of a row of a Parquet file follows from that row alone, whatever the type of its column."""

import base64
import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from support import epochs, ranked, run_script


def rows_with(tmp_path, column, **options):
    pq.write_table(pa.table({"x": column}), tmp_path / "a.parquet")
    return sp.list_shards(tmp_path / "a.parquet").sharding_filter().load_parquet(**options)


def described(value):
    return (value.dtype.name, value.tolist()) if isinstance(value, np.ndarray) else value


def values(pipe):
    """Read the rows alone, together, and on two ranks, which must all give the same."""
    alone = [described(row["x"]) for row in pipe]
    assert [described(row["x"]) for batch in pipe.batch(100) for row in batch] == alone
    assert [described(row["x"]) for rank in range(2) for row in ranked(pipe, rank, 2)] == alone
    return alone


@pytest.mark.parametrize("kind", [pa.list_(pa.int64()), pa.large_list(pa.int64()), pa.list_(pa.int64(), 2)])
def test_a_null_in_one_list_leaves_the_other_arrays_as_they_are(tmp_path, kind):
    lists = [[2**60 + 1, 0], [1, None], [3, 4]] * 3
    expected = [row if None in row else ("int64", row) for row in lists]
    assert values(rows_with(tmp_path, pa.array(lists, kind), arrays=True)) == expected


@pytest.mark.parametrize("arrays", [False, True])
@pytest.mark.parametrize("count", [10, 300], ids=["few rows", "many rows"])
@pytest.mark.parametrize(
    ("kind", "dtype", "lists"),
    [
        (pa.list_(pa.uint64()), "uint64", [[2**63 + 1, 0], [], [7]]),
        (pa.large_list(pa.int16()), "int16", [[], [-1, 2, 3]]),
        (pa.list_(pa.float32(), 2), "float32", [[0.5, -2.0], [1.25, 3.0], [0.0, 8.0]]),
        (pa.list_(pa.int32()), "int32", [[]]),
    ],
)
def test_lists_of_numbers_are_the_rows_own(tmp_path, kind, dtype, lists, count, arrays):
    lists = [lists[at % len(lists)] for at in range(count)]
    pipe = rows_with(tmp_path, pa.array(lists, kind), arrays=arrays)
    expected = [(dtype, row) if arrays else row for row in lists]
    alone = [row["x"] for row in pipe]
    assert list(map(described, alone)) == expected
    assert [described(row["x"]) for batch in pipe.batch(100) for row in batch] == expected
    assert not arrays or all(row.flags.owndata and row.flags.writeable for row in alone)


def test_lists_of_lists_of_one_shape_are_arrays(tmp_path):
    square, others = [[1, 2], [3, 4]], [[[1], [2, 3]], [[1], None], [[1], [None]], None, []]
    column = pa.array([square, *others, square], pa.list_(pa.list_(pa.int16())))
    assert values(rows_with(tmp_path, column, arrays=True)) == [("int16", square), *others, ("int16", square)]


def test_a_tensor_keeps_its_shape(tmp_path):
    tensors = np.arange(24, dtype="float32").reshape(4, 2, 3)
    pipe = rows_with(tmp_path, pa.FixedShapeTensorArray.from_numpy_ndarray(tensors), arrays=True)
    assert values(pipe) == [("float32", tensor.tolist()) for tensor in tensors]


CATEGORY = pa.dictionary(pa.int8(), pa.string())
SHARING = {
    "string view": (pa.string_view(), str),
    "binary view": (pa.binary_view(), str.encode),
    "dictionary": (CATEGORY, str),
    "list of views": (pa.list_(pa.string_view()), str.split),
    "list view": (pa.list_view(pa.string()), str.split),
    "struct": (pa.struct({"a": CATEGORY, "b": pa.string_view()}), lambda text: {"a": text, "b": text}),
    "map": (pa.map_(pa.string(), pa.string_view()), lambda text: [("key", text)]),
}


@pytest.mark.parametrize("name", SHARING)
def test_types_whose_rows_share_their_buffers(tmp_path, name):
    kind, make = SHARING[name]
    expected = [make("word " * n) if n % 4 else None for n in range(21)]
    assert values(rows_with(tmp_path, pa.array(expected, kind))) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_the_json_and_the_arrays_of_hugging_face_datasets(tmp_path, workers):
    import datasets

    mixed, grid = [{"a": 1}, {"bytes": "many", "path": [None]}, None, [1.5, "x"]], [[1, 2], [3, 4]]
    json = datasets.Json()
    features = {"one": json, "list": datasets.List(json), "struct": {"part": json}}
    rows = [{"one": one, "list": [one, {}], "struct": {"part": one}, "grid": grid} for one in mixed]
    features = datasets.Features(features | {"grid": datasets.Array2D((2, 2), "int32")})
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "a.parquet")
    [[found]] = epochs(sp.list_shards(tmp_path).load_parquet(arrays=True).batch(4), 1, workers)
    assert [{name: described(row[name]) for name in features} for row in found] == [
        row | {"grid": ("int32", grid)} for row in rows
    ]


def test_json_that_is_broken_or_too_deep_is_skipped_alone(tmp_path):
    texts = ["[1]", "{", "[" * 201 + "]" * 201, "[" * 9000, '"text"']
    column = pa.ExtensionArray.from_storage(pa.json_(), pa.array(texts))
    assert values(rows_with(tmp_path, column, on_error="skip")) == [[1], "text"]


def test_a_struct_with_a_path_and_a_size_is_no_stored_file(tmp_path):
    listing = [{"bytes": 12, "path": "a.txt"}] * 2
    assert values(rows_with(tmp_path, listing)) == listing


def test_nanoseconds_are_read_without_pandas(tmp_path):
    times = pa.array([1000, 1001, None], pa.timestamp("ns"))
    spans = pa.array([[("wait", 5)], None, []], pa.map_(pa.string(), pa.duration("ns")))
    pq.write_table(pa.table({"time": times, "spans": spans}), tmp_path / "a.parquet")
    script = """
        import sys

        class NoPandas:
            def find_spec(self, name, *_):
                if name == "pandas":
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, NoPandas())
        import shardpipes as sp
        print(list(sp.list_shards(sys.argv[1]).load_parquet().to_tuple("time", "spans").batch(3)))
    """
    first = datetime.datetime(1970, 1, 1, 0, 0, 0, 1), [("wait", np.timedelta64(5, "ns"))]
    assert run_script(script, tmp_path) == f"{[[first, (np.datetime64(1001, 'ns'), None), (None, [])]]}\n"


def test_rows_are_counted_by_their_groups_and_not_by_the_footers_total(tmp_path):
    pq.write_table(pa.table({"x": range(5)}), path := tmp_path / "a.parquet")
    total, one_group = b"\x16\x0a", b"\x19\x1c"  # as Thrift writes these neighbouring fields
    path.write_bytes(path.read_bytes().replace(total + one_group, b"\x16\x00" + one_group))
    assert pq.read_metadata(path).num_rows == 0
    pipe = sp.list_shards(path).sharding_filter().load_parquet()
    assert (len(pipe), values(pipe)) == (5, list(range(5)))


def test_an_encrypted_column_is_an_error_unless_it_is_left_out(tmp_path):
    from pyarrow.parquet import encryption

    class Vault(encryption.KmsClient):
        def wrap_key(self, key, identifier):
            return base64.b64encode(key)

    wanted = encryption.EncryptionConfiguration("1", column_keys={"2": ["name"]}, plaintext_footer=True)
    factory, connection = encryption.CryptoFactory(lambda _: Vault()), encryption.KmsConnectionConfig()
    properties = factory.file_encryption_properties(connection, wanted)
    pq.write_table(
        pa.table({"name": ["a"], "x": [1]}), tmp_path / "a.parquet", encryption_properties=properties
    )
    shards = sp.list_shards(tmp_path).sharding_filter()
    assert values(shards.load_parquet("x")) == [1]
    with pytest.raises(sp.ShardError, match="encrypted. Choose the others with `columns`"):
        list(shards.load_parquet())
