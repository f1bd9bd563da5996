"""`hf://datasets/` paths, against a hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from data_utils import DataError
from data_utils.readers import find_files
from tests.test_data_utils.test_dataset_formats import TEXTS, documents, encoded, write_table
from tests.test_megalm.convert.test_hub import client_of

OLD, NEW = "a" * 40, "b" * 40
URL = "hf://datasets/someone/texts"
_REQUEST = re.compile(r"(?:/api)?/datasets/someone/texts(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        if not (match := _REQUEST.fullmatch(path)):
            return self._answer(404, error="RepoNotFound")
        verb, revision, name = match[1], unquote(match[2] or "main"), unquote(match[3] or "")
        commit = self.server.branches.get(revision, revision)
        if commit not in self.server.commits:
            return self._answer(404, error="RevisionNotFound")
        files = self.server.commits[commit]
        if verb == "resolve":
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self._answer(206, files[name][first : last + 1])
        if verb != "tree":
            return self._answer(200, json.dumps({"id": "someone/texts", "sha": commit}).encode())
        entries = [{"type": "directory", "path": "data", "oid": "0"}] + [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in files.items()
        ]
        below = name and f"{name}/"
        entries = [entry for entry in entries if entry["path"].startswith(below)]
        if "recursive=true" not in query.lower():
            entries = [entry for entry in entries if "/" not in entry["path"].removeprefix(below)]
        return (
            self._answer(200, json.dumps(entries).encode())
            if entries
            else self._answer(404, error="EntryNotFound")
        )

    def _answer(self, status, content=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def files(texts):
        parquet = write_table(tmp_path / "table.parquet", {"text": texts}).read_bytes()
        return {"README.md": b"# Texts", ".gitattributes": b"*", "data/train-00000-of-00001.parquet": parquet}

    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.commits, server.branches = (
        {OLD: files(TEXTS), NEW: files(["new"])},
        {"main": OLD, "refs/pr/1": NEW},
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with client_of(f"http://127.0.0.1:{server.server_port}", tmp_path / "hub"):
        yield server
    server.shutdown()
    server.server_close()


def test_a_dataset_a_folder_a_pattern_and_a_file_give_the_documents(hub):
    for path in ("", "/data/", "/**/train-*.parquet", "/data/train-00000-of-00001.parquet"):
        assert documents(URL + path) == encoded(TEXTS)
    assert documents(f"{URL}@refs/pr/1/data") == encoded(["new"])


def test_a_reader_keeps_its_commit_and_the_next_one_sees_the_new_one(hub):
    (file,) = find_files([URL])
    assert documents(URL) == encoded(TEXTS)
    hub.branches["main"] = NEW
    assert file.open().read() == hub.commits[OLD][f"data/{file.name}"]
    assert documents(URL) == encoded(["new"])


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://datasets/someone/other", "The hub has no dataset"),
        (f"{URL}@v9", "The hub has no dataset"),
        (f"{URL}/data/other.parquet", "does not exist"),
        ("hf://datasets/texts", "OWNER/NAME"),
    ],
)
def test_a_wrong_name_is_explained(hub, url, message):
    with pytest.raises(DataError, match=message):
        documents(url)
