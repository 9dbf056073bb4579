"""A key names one sample, and whatever pairs or divides samples goes by their identity."""

import pytest

import shardpipes as sp
from row_files import file_bytes
from support import number, numbered_shards, ranked, samples, write_tar


def write_rows(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file_bytes(path.suffix[1:], [{"text": text} for text in texts]))
    return path


def in_order(urls, **options):
    return sp.graph("samples", urls, train=False, **options)


def texts(pipe):
    return [row["text"] for row in pipe]


@pytest.fixture
def languages(tmp_path):
    for language in "de", "en":
        write_rows(tmp_path / language / "0.jsonl", [f"{language}{n}" for n in range(3)])
    write_rows(tmp_path / "en/other.jsonl", ["other"])
    return tmp_path


@pytest.fixture
def restarting(tmp_path):
    """Each tar has the keys 0 and 1."""
    for shard in range(3):
        write_tar(tmp_path / f"{shard}.tar", [(f"{n}.cls", b"%d" % (10 * shard + n)) for n in range(2)])
    return tmp_path


def test_only_the_rows_of_files_that_share_a_name_have_their_folders_in_their_keys(languages):
    keys = [row["__key__"] for row in in_order(languages)]
    assert sorted(keys) == [*(f"{name}/0/{n}" for name in ("de", "en") for n in range(3)), "other/0"]


@pytest.mark.parametrize("data", ["languages", "restarting", "two lists"])
def test_excluding_the_keys_of_a_step_drops_that_sample_alone(data, request):
    if data == "two lists":
        folder = request.getfixturevalue("languages")
        pipe = in_order(folder / "de").concat(in_order(folder / "en"))
    else:
        pipe = in_order(request.getfixturevalue(data))
    whole = list(pipe)
    for step in range(len(whole)):
        assert list(pipe.exclude(pipe.batch(1).keys_at(step))) == whole[:step] + whole[step + 1 :]


@pytest.mark.parametrize(
    ("data", "key", "reason"),
    [
        ("languages", "0/1", "in 2 files.*'de/0/1'"),
        ("languages", "fr/0/1", "names no row"),
        ("languages", "de0", "names no row"),
        ("restarting", "1", "several tars.*'0.tar/1'"),
        ("numbered", '["00001", "00002"]', "one bare key"),
        ("numbered", "009.tar/00001", "no listed tar"),
        ("numbered", "00001.cls", "Leave out the extension"),
    ],
)
def test_a_key_that_cannot_name_one_sample_is_refused(data, key, reason, request):
    with pytest.raises(sp.GraphError, match=reason):
        list(in_order(request.getfixturevalue(data), exclude=[key]))


def test_a_key_past_the_end_of_a_counted_file_is_refused(tmp_path):
    with pytest.raises(sp.GraphError, match="has 2 rows"):
        list(in_order(write_rows(tmp_path / "a.parquet", "ab"), exclude=["a/2"]))


def test_a_split_by_a_field_outlasts_new_names_orders_and_formats(tmp_path):
    def held_out(path):
        return set(texts(in_order(path).split_by_key(by="text", train=0.8, val=0.2)["val"]))

    rows = [str(n) for n in range(500)]
    first = held_out(write_rows(tmp_path / "a.parquet", rows))
    assert 70 < len(first) < 130
    assert held_out(write_rows(tmp_path / "b.jsonl", rows[::-1])) == first


def test_a_split_by_a_field_of_json_keeps_its_groups_together(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [(f"{n}.json", b'{"speaker": %d}' % (n % 20)) for n in range(100)])
    parts = samples(shard).split_by_key(by="json.speaker", a=0.5, b=0.5).values()
    first, second = ([int(sample["__key__"]) % 20 for sample in part] for part in parts)
    assert (len(first + second), set(first) & set(second)) == (100, set())
    assert first != [] != second


@pytest.mark.parametrize("data", ["languages", "restarting"])
def test_keys_that_do_not_identify_samples_cannot_split_them(data, request):
    with pytest.raises(sp.GraphError, match='by="id"'):
        in_order(request.getfixturevalue(data)).split_by_key()


def test_join_pairs_shards_by_their_numbers_however_they_sort(tmp_path):
    for n in range(12):
        write_tar(tmp_path / f"img-{n:02d}.tar", [("0.cls", b"%d" % n)])
        write_tar(tmp_path / f"cap-{n}.tar", [("0.txt", b"%d" % n)])
    joined = samples(tmp_path / "img-*").join(tmp_path / "cap-*")
    assert [(number(sample), int(sample["txt"])) for sample in joined] == [(n, n) for n in range(12)]


def test_zip_refuses_parallel_text_that_a_blank_line_has_shifted(tmp_path):
    def pairs(german):
        (tmp_path / "en.txt").write_text("one\n\nthree\nfour\n")
        (tmp_path / "de.txt").write_text(german)
        english, other = (sp.list_shards(tmp_path / name).load_lines() for name in ("en.txt", "de.txt"))
        return [texts(pair) for pair in english.zip(other)]

    assert pairs("eins\n\ndrei\nvier\n") == [["one", "eins"], ["three", "drei"], ["four", "vier"]]
    with pytest.raises(sp.SampleError, match="lines 3 and 2"):
        pairs("eins\nzwei\ndrei\nvier\n")
    with pytest.raises(sp.SampleError, match="ended before the others"):
        pairs("eins\n\nvier\n")


def test_zip_refuses_parallel_tars_that_have_come_apart(tmp_path):
    images, captions = (samples(numbered_shards(tmp_path / name, [4, 4])) for name in ("images", "captions"))
    together = images.zip(captions).sharding_filter().map(lambda pair: tuple(map(number, pair)))
    assert sorted(pair for rank in range(3) for pair in ranked(together, rank, 3)) == [
        (n, n) for n in range(8)
    ]
    with pytest.raises(sp.SampleError, match="would be paired with '00002'"):
        list(images.zip(captions.filter(lambda sample: number(sample) != 1)))
