"""A secret in a shard's name or options is used to read the shard, and appears nowhere."""

import json
import os
import stat
import tempfile
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from servers import free_port
from shardpipes._errors import shown
from shardpipes._io.disk import ownership
from shardpipes._io.urls import Shard
from shardpipes._sources.mixture_file import read_mixture
from shardpipes._sources.shard_lists import shards_signature
from shardpipes.datapipes.iter import IterableWrapper
from support import command, loader, samples, until_error, write_tar

SECRET = "sesame42x"


@pytest.fixture
def data(tmp_path):
    write_tar(
        tmp_path / "a.tar", [(f"{n}.{field}", b"%d" % n) for n in range(20) for field in ("cls", "txt")]
    )
    (tmp_path / "a.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(20)))
    pq.write_table(pa.table({"n": range(20)}), tmp_path / "a.parquet")
    return tmp_path


@pytest.fixture(params=["query", "password", "variable", "argument"])
def name_of(request, web, data):
    """A function from a file to a name for it that holds the secret."""
    pattern = {
        "query": f"{web.url}/FILE?ticket={SECRET}",
        "password": f"{web.url.replace('://', f'://me:{SECRET}@')}/FILE",
        "variable": f"pipe:STORE_LOGIN={SECRET} cat {data}/FILE",
        "argument": f"pipe:true {SECRET} && cat {data}/FILE",
    }[request.param]
    return lambda file: pattern.replace("FILE", file)


def all_that_is_in(error):
    """The text of an error, of its attributes, and of every exception that is chained to it."""
    if error is None:
        return ""
    own = f"{''.join(traceback.format_exception(error, limit=0))} {error!r} {vars(error)}"
    return own + all_that_is_in(error.__cause__) + all_that_is_in(error.__context__)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("data/what?a=b.tar", None),
        ("s3://bucket/a-?.tar", None),
        ("az://box@account/a.tar", None),
        ("hf://datasets/team/set@v2/a.tar", None),
        ("http://[::1]:80/a@2x.tar", None),
        ("pipe:aws s3 cp s3://bucket/a-{0..9}.tar -", None),
        ("pipe:curl -fsSL --oauth $TOKEN 'https://host/a.tar' | gunzip -c || true", None),
        ("pipe:./fetch 000123 ~/data/shard 2>&1", None),
        ("https://host/a.tar?k='one two'", "https://host/a.tar?***"),
        ("simplecache::https://token@host/a.tar", "simplecache::https://***@host/a.tar"),
        ("https://me:one/two@host/a.tar", "https://***@host/a.tar"),
        ("sftp://me:one@two three@host/a@2x.tar", "sftp://me:***@host/a@2x.tar"),
        ("az://box/a.tar?sv=1&sig=one", "az://box/a.tar?***"),
        ("pipe:S3_PW='one two' get a.tar", "pipe:S3_PW=*** get a.tar"),
        (
            'pipe:get -H "X-Pass: a; b" --sas=/one --pin 123 a.tar',
            "pipe:get -H *** --sas=*** --pin *** a.tar",
        ),
        ("pipe:get -pone+two b25lCg== one.two a.tar", "pipe:get *** *** *** a.tar"),
        ("pipe:rclone cat :s3,key=one:bucket/a.tar", "pipe:rclone cat ***/a.tar"),
        ("pipe:ssh me@host 'PW=one cat /data/a.tar'", "pipe:ssh *** ***/a.tar"),
        ("pipe:curl 'https://me:one@host/a.tar?two'", "pipe:curl https://***@host/a.tar?***"),
        ("a.tar::pipe:get one-two b.tar", "a.tar::pipe:get *** b.tar"),
    ],
)
def test_a_name_keeps_only_what_says_where_the_shard_is(name, expected):
    assert shown(name) == shown(shown(name)) == (expected or name)


@pytest.mark.parametrize("file", ["a.tar", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("workers", [0, 1])
def test_samples_and_batches_have_the_name_without_the_secret(name_of, file, workers):
    pipe, name = sp.list_shards(name_of(file)).load_by_extension(), name_of(file)
    with loader(pipe.batch(10).collate().concat(pipe.batch(1).collate()), workers) as running:
        [url] = {url for batch in running for url in batch["__url__"]}
    assert (url, SECRET in json.dumps(url), file in url) == (shown(name), False, True)
    assert len(list(pipe.filter(lambda sample: sample["__url__"] == url))) == 20


def test_members_and_mixtures_have_no_secret(name_of, tmp_path):
    members = sp.list_shards(name_of("a.tar")).load_tar()
    mixed = sp.mix([{"shard_path": name_of("a.tar")}], index=tmp_path / "index").load_tar().group_by_key()
    for pipe in (members, members.map(dict).group_by_key(), mixed):
        text = repr(list(pipe))
        assert ("a.tar" in text, SECRET in text) == (True, False)


def test_a_notebook_saves_no_secret(name_of):
    shards = sp.list_shards(name_of("a.tar"))
    pipe = shards.load_tar().group_by_key()
    peeks = [shards.peek(), shards.batch(2).peek(), shards.map(lambda url: {"in": [url]}).peek(), pipe.peek()]
    assert peeks[0] == [name_of("a.tar")]
    for view in (*peeks, pipe, pipe.join([name_of("a.tar")], prefix="b."), pipe.explain(), pipe.dry_run()):
        assert SECRET not in f"{view!r} {view} {view._repr_html_()}"


def test_the_drawing_of_a_ported_pipe_hides_the_options_of_its_client():
    pipe = IterableWrapper(["s3://bucket/a.tar"]).open_files_by_fsspec(mode="rb", secret=SECRET)
    assert "open_files_by_fsspec(mode='rb', secret=***)" in repr(pipe)


def test_saved_shards_and_states_have_no_secret(name_of, tmp_path):
    pipe = samples(name_of("a.tar"))
    pipe.map(lambda sample: sample | {"from.txt": sample["__url__"]}).save(f"{tmp_path}/out/%d.tar")
    saved = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert (b"/a.tar" in saved, SECRET.encode() in saved) == (True, False)
    next(iter(running := loader(pipe)))
    assert SECRET not in json.dumps(running.state_dict())


def test_a_state_names_commands_and_signed_urls_as_the_releases_did():
    names = ["pipe:PW=one get --token two -H 'X: y' s3://b/a.tar", "https://me:pw@host/b.tar?sig=one"]
    assert shards_signature([Shard(name) for name in names])["shard names"] == "68f03dcd3d69685e"


def test_the_commands_print_no_secret(data):
    (data / "b.tar").write_bytes((data / "a.tar").read_bytes()[:5000])
    line = f"pipe:STORE_LOGIN={SECRET} cat {data}/{{a,b}}.tar"
    for arguments in (["check", "--json"], ["inspect"]):
        done = command(*arguments, line)
        output = done.stdout + done.stderr
        assert ("STORE_LOGIN=***" in output, SECRET in output) == (True, False)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_error_of_a_function_names_the_shard_without_the_secret(name_of, workers):
    with loader(samples(name_of("a.tar")).map(lambda sample: 1 / 0), workers) as running:
        _, error = until_error(running, sp.SampleError)
    assert (error.url, SECRET in all_that_is_in(error)) == (shown(name_of("a.tar")), False)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        (f"HOST/a.tar?ticket={SECRET}", None),
        (f"HOST/a.tar?ticket={SECRET}", {"client_kwargs": {"trust_env": False}}),
        (f"simplecache::HOST/a.tar?ticket={SECRET}", None),
        ("HOST/a.tar", {"headers": {"X-Login": f"{SECRET}\n"}}),
        (f"http://me:{SECRET}/x@127.0.0.1/a.tar", None),
    ],
)
def test_a_failed_request_leaves_no_secret_in_errors_or_logs(web, monkeypatch, caplog, url, options):
    monkeypatch.setenv("SHARDPIPES_RETRIES", "1")
    caplog.set_level("INFO", "shardpipes")
    host = web.url if "?" not in url else f"http://127.0.0.1:{free_port()}"
    with pytest.raises(sp.ShardError, match=r"a\.tar") as caught:
        sp.list_shards(url.replace("HOST", host), storage_options=options)
    assert SECRET not in all_that_is_in(caught.value) + caplog.text


@pytest.mark.parametrize(
    "secret",
    [SECRET, f"--sas={SECRET}", f"-H 'X-Login: {SECRET}'", "-k sesame", "$STORE_LOGIN", f"key={SECRET}"],
)
def test_a_command_that_repeats_its_secret(spool, monkeypatch, caplog, secret):
    monkeypatch.setenv("SHARDPIPES_RETRIES", "1")
    monkeypatch.setenv("STORE_LOGIN", SECRET)
    caplog.set_level("INFO", "shardpipes")
    _, error = until_error(samples(f"pipe:echo cannot fetch {secret} a.tar >&2; exit 9"))
    assert "It said: 'cannot fetch " in str(error)
    assert "try 1 failed" in caplog.text
    assert "sesame" not in all_that_is_in(error) + caplog.text


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("exists", [False, True])
def test_the_cache_and_the_spool_are_private(web, data, spool, usual_umask, exists):
    cache, own_spool = data / "cache", spool / f"shardpipes-spool-{os.getuid()}"
    for folder in [cache, own_spool] * exists:
        folder.mkdir()
    list(samples(f"{web.url}/a.tar", cache_dir=cache))
    assert [mode(cache), mode(own_spool)] == [0o755 if exists else 0o700] * 2
    assert [mode(path) for path in (*cache.glob("process-*"), *own_spool.glob("process-*"))] == [0o700] * 2
    [entry] = cache.glob("*.shard")
    assert mode(entry) == 0o600
    entry.chmod(0o644)
    list(samples(f"{web.url}/a.tar", cache_dir=cache))
    assert mode(entry) == 0o600


def test_in_another_users_folder_the_cache_has_a_folder_of_its_own(web, data, monkeypatch):
    cache = data / "scratch"
    monkeypatch.setattr(ownership, "belongs_to_another_user", lambda path: path == str(cache))
    list(samples(f"{web.url}/a.tar", cache_dir=cache))
    [own] = cache.iterdir()
    assert (mode(own), len(list(own.glob("*.shard")))) == (0o700, 1)


def test_an_upload_waits_in_private_and_a_local_shard_follows_the_umask(tmp_path, usual_umask, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with sp.TarWriter(f"memory://{tmp_path.name}/a.tar") as writer:
        writer.write({"__key__": "a", "cls": 1})
        assert [mode(path) for path in tmp_path.iterdir()] == [0o600]
    with sp.TarWriter(tmp_path / "a.tar") as writer:
        writer.write({"__key__": "a", "cls": 1})
    assert mode(tmp_path / "a.tar") == 0o644


def test_an_entry_of_a_mixture_has_the_default_name_that_states_hold():
    [entry], _ = read_mixture([{"shard_path": f"pipe:PW={SECRET} get --token one a.tar"}], None, None)
    assert (entry.name, SECRET in entry.label) == (f"pipe:PW={SECRET} get --token *** a.tar", False)


def test_a_token_with_dots_is_not_taken_for_the_name_of_a_file(data, spool):
    [row] = sp.list_shards(f"pipe:cat {data}/a.jsonl && true --token {SECRET}.abc").load_jsonl().peek()
    assert row["__key__"] == "a/0"


def test_the_members_of_a_ported_pipe_have_no_secret(web, data):
    opened = IterableWrapper([f"{web.url}/a.tar?ticket={SECRET}"]).read_from_http()
    assert SECRET not in repr([opened.peek(), *opened.load_from_tar(), *opened.load_from_tar().webdataset()])
