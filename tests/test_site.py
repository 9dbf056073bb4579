"""The built manual, in a real browser."""

import functools
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import shardpipes as sp
from browser import chromium_page
from support import ROOT, built_in_methods

SITE = ROOT / "build" / "site"
pytestmark = pytest.mark.skipif(
    not SITE.exists(), reason="`make docs` builds the site, and so does `make test`"
)


@pytest.fixture(scope="module")
def address():
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=SITE)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def page():
    with chromium_page() as page:
        yield page


def test_no_file_of_the_site_loads_anything_from_another_host():
    loads = r"""(?:\bsrc=|<link[^>]*href=|url\(|@import )["']?((?:https?:)?//[^"') >]+)"""
    files = [path for path in SITE.rglob("*") if path.suffix in (".html", ".css")]
    assert len(files) > 50
    assert [url for path in files for url in re.findall(loads, path.read_text())] == []


@pytest.mark.parametrize("name", ["index", "concepts/ranks", "notebooks/1-tour", "reference/python/pipe"])
def test_a_page_finds_all_that_it_asks_for_on_its_own_host(page, address, name):
    failures = []
    page.on("requestfailed", lambda request: failures.append(request.url))
    page.on("response", lambda answer: answer.ok or answer.status == 304 or failures.append(answer.url))
    page.goto(f"{address}/{name}.html", wait_until="load")
    assert page.locator("article h1").count() == 1
    assert [url for url in failures if not url.endswith("favicon.ico")] == []


def test_search_finds_a_guide(page, address):
    page.goto(f"{address}/search.html?q=slurm")
    page.get_by_role("link", name="Slurm and torchrun").and_(page.locator("#search-results a")).first.click()
    page.wait_for_url("**/guides/clusters.html*")
    assert "sharding_filter" in page.locator("article").inner_text()


def test_the_python_reference_has_every_public_name():
    documented = "".join(path.read_text() for path in SITE.glob("reference/python/*.html"))
    names = [name for name in sp.__all__ if name != "testing"] + [
        f"Pipe.{name}" for name in built_in_methods()
    ]
    assert [name for name in names if f'id="shardpipes.{name}"' not in documented] == []
