"""Hub names, against a hub on loopback that can move its branch, fail or hang."""

import hashlib
import json
import shutil
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import megalm as package
from data_utils.errors import DataError
from data_utils.hub import pinned_snapshots
from data_utils.tokenization import load_tokenizer
from megalm.convert import open_model, transformers_folder
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from megalm.training.run import train
from tests.families import opened, saved_as_multimodal
from tests.models import random_tokens
from tests.ranks import on_ranks
from tests.runs import tiny
from tests.shared_data import REPO

OLD, NEW = "a" * 40, "b" * 40
NAME = "someone/tiny"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        if NAME not in self.path:
            return self._answer(404)
        hub.requests.append(f"{self.command} {self.path}")
        if hub.hangs_on in self.path:
            return hub.released.wait(60)
        is_listing = parts[0] == "api"
        revision = parts[5] if is_listing else parts[3]
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self._answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if is_listing:
            listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._answer(200, json.dumps(listing).encode())
        content = files["/".join(parts[4:])]
        return self._answer(
            200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        )

    do_HEAD = do_GET

    def _answer(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def client_of(endpoint, cache):
    """The client reads its variables once, when it is imported."""
    from huggingface_hub import constants

    with mock.patch.multiple(
        constants,
        ENDPOINT=endpoint,
        HUGGINGFACE_CO_URL_TEMPLATE=endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        HF_HUB_CACHE=str(cache),
        HF_HUB_OFFLINE=False,
        HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        HF_HUB_DISABLE_TELEMETRY=True,
    ):
        yield


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    model = REPO / "tests/released/0.1.0/models/gpt2"
    files = {path.name: path.read_bytes() for path in model.iterdir() if path.is_file()}
    server.commits = {commit: files | {"chat_template.jinja": commit.encode()} for commit in (OLD, NEW)}
    server.branches, server.requests = {"main": OLD, "v1": OLD}, []
    server.hangs_on, server.released = "nothing", threading.Event()
    server.endpoint = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.chdir(tmp_path)
    with client_of(server.endpoint, tmp_path / "cache"):
        yield server
    server.released.set()
    server.shutdown()
    server.server_close()


def _commit(name, world=None):
    with open_model(name, world) as stored:
        assert stored.usage.chat_template == stored.path.name
        return stored.path.name


def test_the_text_model_of_a_multimodal_one_is_fetched_by_its_index_and_checked_first(hub, tmp_path):
    folder, shard = tmp_path / "published", "model.safetensors-00001-of-00001.safetensors"
    theirs = saved_as_multimodal(folder, "qwen3_5_text", "model.language_model.", "model.visual")
    weight_map = dict.fromkeys(load_file(folder / "model.safetensors"), shard)
    (folder / "model.safetensors").rename(folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"other.safetensors": b"unused"}
    unknown = files["config.json"].replace(b'"head_dim"', b'"new_trick": 2, "head_dim"')
    hub.commits = {OLD: files | {"config.json": unknown}, NEW: files}
    with pytest.raises(UserError, match="has new_trick"):
        opened(NAME)
    assert not [request for request in hub.requests if "safetensors" in request]

    hub.branches["main"], tokens = NEW, random_tokens(1, 9)
    assert_close(opened(NAME)(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    assert not [request for request in hub.requests if "other" in request]


def test_a_name_follows_its_branch_and_a_revision_stays(hub):
    assert _commit(NAME) == OLD
    hub.branches["main"] = NEW
    assert [_commit(name) for name in (NAME, f"{NAME}@v1", f"{NAME}@{OLD}")] == [NEW, OLD, OLD]
    assert not [request for request in hub.requests if "/resolve/main" in request]
    for load, error in ((_commit, UserError), (load_tokenizer, DataError)):
        with pytest.raises(error, match="no such revision"):
            load(f"{NAME}@v9")


@pytest.mark.parametrize("hangs_on", ["/api/", "/resolve/"])
def test_a_hanging_hub_gives_the_cached_model_or_one_message(hub, tmp_path, monkeypatch, hangs_on):
    _commit(NAME)
    hub.branches["main"], hub.hangs_on, started = NEW, hangs_on, time.monotonic()
    monkeypatch.setenv("MEGALM_HUB_TIMEOUT", "0.2")
    assert _commit(NAME) == OLD
    shutil.rmtree(tmp_path / "cache")
    for load, error in ((_commit, UserError), (load_tokenizer, DataError)):
        with pytest.raises(error, match=r"no answer in 0\.2 s; \$MEGALM_HUB_TIMEOUT"):
            load(NAME)
    assert time.monotonic() - started < 20


def test_a_cached_tokenizer_needs_no_hub(hub):
    fingerprint = load_tokenizer(f"{NAME}@v1").fingerprint
    hub.requests.clear()
    assert load_tokenizer(f"{NAME}@v1").fingerprint == fingerprint
    assert not hub.requests


def _load_as_rank(endpoint, folder, shared):
    world = World()
    host = "one" if shared else f"host{world.rank}"
    with client_of(endpoint, folder / host), mock.patch("socket.gethostname", return_value=host):
        commit = package.load(NAME, world=world, tokenizer=f"{NAME}@v1").usage.chat_template
    world.close()
    return commit


@pytest.mark.parametrize("shared", [True, False], ids=["one host", "two hosts"])
def test_one_rank_resolves_a_name_and_one_of_each_host_downloads(hub, tmp_path, shared):
    assert on_ranks(2, _load_as_rank, hub.endpoint, tmp_path, shared, tensor=1) == [OLD, OLD]
    assert len([request for request in hub.requests if "/revision/main" in request]) == 1
    assert len([request for request in hub.requests if "/revision/v1" in request]) == 1
    assert hub.requests.count(f"HEAD /{NAME}/resolve/{OLD}/model.safetensors") == (1 if shared else 2)


def _train_as_rank(endpoint, cache, config):
    with client_of(endpoint, cache):
        train(config, console=False)


def test_a_run_asks_once_and_resumes_with_the_commit_that_it_began_with(hub, tmp_path):
    from megalm.convert import export_model

    config = tiny(
        tmp_path / "run",
        model={"vocab_size": None},
        data={"tokenizer": f"{NAME}@v1"},
        loss={"parent": NAME},
        train={"steps": 2, "eval_every": 0},
    )
    on_ranks(2, _train_as_rank, hub.endpoint, tmp_path / "cache", config.replace("train", stop_at=1))
    assert len([request for request in hub.requests if "/api/" in request]) == 2
    hub.branches["main"] = NEW
    hub.requests.clear()
    _train_as_rank(hub.endpoint, tmp_path / "cache of another cluster", config)
    assert hub.requests and all(OLD in request for request in hub.requests)
    export_model(tmp_path / "run", tmp_path / "out", check=False)
    assert (tmp_path / "out/chat_template.jinja").read_text() == OLD


def test_transformers_gets_a_folder_of_one_commit_and_never_asks_the_hub_itself(hub):
    with pinned_snapshots():
        settings = Path(transformers_folder(NAME))
        assert not (settings / "model.safetensors").exists()
        hub.branches["main"] = NEW
        assert transformers_folder(NAME, weights=True) == str(settings)
    assert (settings.name, (settings / "model.safetensors").exists()) == (OLD, True)
