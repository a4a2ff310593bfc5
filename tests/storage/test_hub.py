"""hf:// URLs, through the real client and a stand-in for the Hub on loopback."""

import json
import re
from contextlib import closing
from urllib.parse import unquote, urlsplit

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, StorageError
from distckpt.storage import open_directory, retry, transfers
from tests.storage import proxy as faults
from tests.storage.helpers import MIB, noise, read_range

constants = pytest.importorskip("huggingface_hub.constants")

REPOSITORY = "hf://team/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `tmp_path` as a repository that can only be read. Put faults ahead of its one rule."""

    def serve(exchange):
        route = r"/(?:api/models/)?team/model(?:/(tree|resolve)/main/?(.*))?"
        found = re.fullmatch(route, unquote(urlsplit(exchange.path).path))
        if exchange.command != "GET" or not found:
            return exchange.reply(403, [], b"")
        if not (path := tmp_path / (found[2] or "")).exists():
            return exchange.reply(404, [("X-Error-Code", "EntryNotFound")], b"")
        if found[1] == "resolve":
            start, last = map(int, re.findall(r"\d+", exchange.headers["Range"]))
            return exchange.reply(206, [], path.read_bytes()[start : last + 1])
        entries = [
            {"type": "directory" if each.is_dir() else "file", "size": each.stat().st_size, "oid": "0"}
            | {"path": str(each.relative_to(tmp_path))}
            for each in path.iterdir()
        ]
        return exchange.reply(200, [], json.dumps(entries if found[1] else {"id": "team/model"}).encode())

    with closing(faults.Proxy("")) as server:
        server.spoil(serve)
        server.options = {"endpoint": server.endpoint, "token": False}
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


def test_a_checkpoint_loads_from_a_hub_that_rations_requests(hub, tmp_path, monkeypatch):
    with CheckpointManager(tmp_path / "run", {"weights": torch.arange(5.0)}) as manager:
        manager.save(7)
    waits, state = [], {"weights": torch.zeros(5)}
    monkeypatch.setattr(retry, "sleep", waits.append)
    hub.rules.insert(0, faults.Rule(faults.refuse(429, retry_after="40"), "/api/models/team/model ", 2))
    assert distckpt.load(f"{REPOSITORY}/run", state, storage_options=hub.options).step == 7
    assert (state["weights"].tolist(), waits) == ([0, 1, 2, 3, 4], [40, 40])


def test_a_long_file_costs_no_more_api_calls_than_a_short_one(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "PART_BYTES", MIB // 8)
    (tmp_path / "file").write_bytes(noise(MIB))
    assert read_range(open_directory(REPOSITORY, hub.options), "file", 0, MIB) == noise(MIB)
    assert hub.count("/api/") <= 2
    assert (hub.count("/resolve/"), hub.count(f"-{MIB - 1}")) == (8, 1)


def test_a_repository_as_a_root_earns_a_warning(hub, caplog):
    with pytest.raises(StorageError):
        CheckpointManager(f"{REPOSITORY}/run", {"weights": torch.ones(1)}, storage_options=hub.options)
    assert "each file is a commit" in caplog.text
