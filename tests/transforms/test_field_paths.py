"""Names such as "json.meta.label", which lead into a field."""

import gzip
import json
import warnings

import pytest

import shardpipes as sp

RECORD = {"meta": {"label": 3, "tags": ["a", "b"]}}
ENCODED = sp.from_iterable([{"json": json.dumps(RECORD).encode(), "txt": b"words"}] * 3)


def test_stages_take_a_path_where_they_take_a_field():
    decoded = ENCODED.decode()
    assert decoded.to_tuple("cls;json.meta.label", "json.meta.tags.1").peek() == [(3, "b")]
    assert decoded.rename(label="json.meta.label").peek() == [{"json": RECORD, "txt": "words", "label": 3}]
    assert decoded.map_dict(**{"json.meta.label": str}).to_tuple("json.meta").peek() == [
        ({"label": "3", "tags": ["a", "b"]},)
    ]


def test_decode_only_decodes_the_field_that_a_path_leads_into():
    zipped = sp.from_iterable([{"json.gz": gzip.compress(json.dumps(RECORD).encode())}])
    with warnings.catch_warnings(action="error"):
        assert list(ENCODED.decode(only="json.meta.label").batch(3)) == [
            [{"json": RECORD, "txt": b"words"}] * 3
        ]
        assert list(zipped.decode(only="json.gz.meta.label").to_tuple("json.gz.meta.label")) == [(3,)]


def test_a_field_of_that_very_name_comes_first():
    pipe = sp.from_iterable([{"json": b'{"cls": 1}', "json.cls": b"2"}]).decode(only="json.cls")
    assert list(pipe) == [{"json": b'{"cls": 1}', "json.cls": 2}]
    assert list(pipe.decode().to_tuple("json.cls")) == [(2,)]


@pytest.mark.parametrize(
    ("pipe", "path", "words"),
    [
        (ENCODED, "json.meta", "'json' has not been decoded"),
        (
            ENCODED.decode(),
            "json.meta.lable",
            r"'json.meta' has no 'lable'. Its keys are \['label', 'tags'\]",
        ),
        (ENCODED.decode(), "json.meta.tags.2", "'json.meta.tags' has no '2'"),
        (ENCODED.decode(), "yaml.meta", "Its fields are"),
    ],
)
def test_a_path_that_leads_nowhere(pipe, path, words):
    with pytest.raises(sp.SampleError, match=words):
        list(pipe.to_tuple(path))
