"""`join` on files of rows, laid out as Dolma has its documents and their attributes."""

import pytest

import shardpipes as sp
from changes.runs import run
from row_files import file_bytes
from support import loader, shrink_sections

COUNTS = 23, 0, 9


def write(folder, extension, row, counts=COUNTS):
    folder.mkdir(parents=True)
    for number, count in enumerate(counts):
        rows = [row(100 * number + n) for n in range(count)]
        if rows or extension != "parquet":
            (folder / f"{number}.{extension}").write_bytes(file_bytes(extension, rows))
    return folder


def document(n):
    return {"id": n, "source": "web", "text": f"text {n}"}


def attributes(n):
    return {"id": n, "source": "web", "attributes": {"score": n % 3}}


NUMBERS = [100 * number + n for number, count in enumerate(COUNTS) for n in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("extensions", [("jsonl.gz", "jsonl.gz"), ("jsonl", "jsonl"), ("parquet", "jsonl")])
def test_attributes_choose_the_documents(tmp_path, monkeypatch, extensions, workers):
    shrink_sections(monkeypatch, tmp_path / "cache")
    own = write(tmp_path / "documents", extensions[0], document, counts := (23, 5, 9))
    other = write(tmp_path / "attributes", extensions[1], attributes, counts)
    good = sp.graph("samples", own, join=other).filter(lambda row: row["attributes"]["score"] == 1)
    with loader(good, workers) as rows:
        found = sorted((row["id"], row["text"]) for row in rows)
    numbers = [100 * number + n for number, count in enumerate(counts) for n in range(count)]
    assert found == [(n, f"text {n}") for n in numbers if n % 3 == 1]
    assert sum(int(batch["document_ids"].amax(1).sum()) for batch in sp.graph("text_packed", good)) == len(
        found
    )


def test_joined_rows_resume_on_other_ranks_and_from_a_store(tmp_path, web):
    write(tmp_path / "documents", "jsonl", document)
    write(tmp_path / "attributes", "jsonl.gz", attributes)
    other = f"{web.url}/attributes/{{0..2}}.jsonl.gz"
    pipe = sp.graph("samples", tmp_path / "documents", join=other, prefix="Q.", shuffle_buffer=4)
    pipe = pipe.map(lambda row: (row["id"], row["Q.attributes"]["score"]))
    first, states = run(pipe, 2, steps=5)
    assert sorted(first + run(pipe, 3, states)[0]) == [(n, n % 3) for n in NUMBERS]


def test_rows_in_another_order_are_an_error(tmp_path):
    own = write(tmp_path / "documents", "jsonl", document)
    other = write(tmp_path / "attributes", "jsonl", lambda n: attributes(n + (n > 20)))
    for prefix in "", "new.":
        with pytest.raises(
            sp.SampleError, match=r"key '0/21', field 'id': it is 21 here, and 22 in the same"
        ):
            list(sp.list_shards(own).load_jsonl().join(other, prefix=prefix))


def test_a_partner_that_is_too_short_is_an_error_and_a_broken_row_keeps_its_place(tmp_path):
    own = write(tmp_path / "documents", "jsonl", document)
    other = write(tmp_path / "attributes", "jsonl", attributes, (21, 0, 9))
    (own / "2.jsonl").write_text((own / "2.jsonl").read_text().replace('{"id": 203', "{broken"))
    rows = sp.list_shards(own).load_jsonl(on_error=sp.Skip(share=1))
    with pytest.raises(sp.ShardError, match=r"0\.jsonl' has fewer rows"):
        list(rows.join(other))
    with pytest.raises(sp.GraphError, match="none may be missing"):
        rows.join(other, missing="skip")
    whole = write(tmp_path / "whole", "jsonl", attributes)
    assert [row["id"] for row in rows.join(whole)] == [n for n in NUMBERS if n != 203]
    with pytest.raises(sp.GraphError, match=r"it has 23 rows, and its partner .* 21"):
        sp.list_shards(own, index=tmp_path / "i").load_jsonl().join(
            sp.list_shards(other, index=tmp_path / "i")
        )
