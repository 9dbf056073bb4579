"""Reads files from the Hugging Face Hub.

huggingface_hub finds the file's URL and the user's token, and plain HTTP reads the file. The Hub limits the
rate of requests for such URLs, and redirects each to a download server. `HttpSource` remembers that redirect,
so a shard costs one limited request however many ranges it is read in.
"""

from __future__ import annotations

import importlib
from typing import Any

from shardpipes._io.remote import filesystems
from shardpipes._io.remote.http import Address, HttpSource


class HubSource(HttpSource):
    """A file with an `hf://` URL."""

    advice_when_refused = (
        "For a gated or private repository, ask for access on its page, and then set HF_TOKEN or run "
        "`hf auth login`."
    )

    def address(self) -> Address:
        return filesystems.attempt(self.url, self.options, _address, fresh=False)


def _address(filesystem: Any, path: str) -> Address:
    hub = importlib.import_module("huggingface_hub")
    headers = hub.utils.build_hf_headers(token=filesystem.token)
    file = filesystem.resolve_path(path)
    if not hasattr(file, "repo_id"):  # the file is in a bucket, not a repository
        return filesystem.url(path), headers
    # `filesystem.url` would list the file's folder first, in every process of the job.
    place = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": filesystem.endpoint}
    return hub.hf_hub_url(file.repo_id, file.path_in_repo, **place), headers
