"""What a resident site refuses, what it keeps between messages, and how it retries."""

import json
import ssl
import threading
import weakref
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import httpx
import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.supercore.run import RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity

from fedquad_flwr import __version__
from fedquad_flwr.config.compose import compose
from fedquad_flwr.deployment.site_file import read_site_file, set_key, write_site_file
from fedquad_flwr.flower import supernode
from fedquad_flwr.flower.executor import MOST_WAYS, Executor
from fedquad_flwr.flower.records import decode_reply, encode_config, encode_task
from fedquad_flwr.queries.messages import Task

MAJOR, MINOR, _ = __version__.split(".", 2)


@pytest.fixture(scope="module")
def cfg():
    return compose(["data=custom"])


@pytest.fixture
def executor(root, tmp_path, monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr("fedquad_flwr.flower.executor.gc.freeze", lambda: None)
    write_site_file(tmp_path / "site", "east", root / "east")
    return Executor(partial(read_site_file, tmp_path / "site"))


def greeting(cfg, **records):
    content = encode_task(Task("hello", cfg, clients=[0]), cfg)
    return Message(RecordDict({**content, "config": encode_config(cfg, 60)} | records), 5, "query")


def of_version(cfg, version):
    return ConfigRecord({**encode_config(cfg, 60), "version": version})


def test_what_is_not_our_task_is_refused_in_words_and_logged(executor, cfg, tmp_path):
    objects = Array("object", (1,), "numpy.ndarray", npy_of_objects(tmp_path))
    newer = f"{MAJOR}.{int(MINOR) + 1}.0"
    refused = [
        ("another app", Message(RecordDict({"arrays": ArrayRecord([np.ones(2)])}), 5, "train")),
        ("an older FedQuad", greeting(cfg, config=ConfigRecord({"settings.seed": 0}))),
        (f"{__version__} and the server has {newer}", greeting(cfg, config=of_version(cfg, newer))),
        ("can read", greeting(cfg, task=ConfigRecord({"kind": "hello"}))),
        ("can read", greeting(cfg, arrays=ArrayRecord({"w": objects}))),
    ]
    for words, message in refused:
        assert words in executor.answer(message).error.reason
    lines = map(json.loads, (tmp_path / "site/requests.jsonl").read_text().splitlines())
    assert sum("refused" in line for line in lines) == len(refused)
    patched = greeting(cfg, config=of_version(cfg, f"{MAJOR}.{MINOR}.99"))
    assert decode_reply(executor.answer(patched).content).details["name"] == "east"


def npy_of_objects(folder):
    """NumPy stores them with pickle, which a site must never load."""
    np.save(folder / "objects.npy", np.array([{}], object))
    return (folder / "objects.npy").read_bytes()


def test_an_edit_of_the_sites_file_applies_to_the_next_task(executor, cfg, tmp_path):
    def threshold():
        return decode_reply(executor.answer(greeting(cfg)).content).details["min_class_count"]

    assert threshold() == 5
    set_key(tmp_path / "site", "min-class-count", 8)
    assert threshold() == 8
    (tmp_path / "site/site.toml").write_text("[")
    assert "site.toml" in executor.answer(greeting(cfg)).error.reason


def test_one_site_serves_a_run_and_is_freed_for_the_next(executor, cfg, monkeypatch):
    executor.answer(greeting(cfg))
    first = weakref.ref(executor._site)
    executor.answer(greeting(cfg))
    assert executor._site is first()
    monkeypatch.setattr(TaskIdentity, "_run_id", 2)
    executor.answer(greeting(cfg))
    assert first() is None


def test_a_server_that_varies_its_settings_cannot_fill_the_memory(executor, cfg):
    for size in range(8, 9 + 2 * MOST_WAYS):
        message = greeting(replace(cfg, data=replace(cfg.data, size=size)))
        assert decode_reply(executor.answer(message).content).details["size"] == size
        assert len(executor._site.host._loaded) <= MOST_WAYS


class StartedAfresh(Exception):
    pass


@pytest.fixture
def inbox(executor, monkeypatch):
    """Its run goes on for two questions, and has ended at the third."""
    for name in ("POLL_SECONDS", "WATCH_SECONDS", "IDLE_SECONDS"):
        monkeypatch.setattr(supernode, name, 0)
    monkeypatch.setattr(supernode.os, "execv", Mock(side_effect=StartedAfresh))
    inbox = supernode._Inbox(executor)
    inbox._ask_for_run = Mock(side_effect=[None, None, RunNotRunningException])
    return inbox


def test_work_on_a_stopped_run_is_dropped(inbox, cfg):
    endless = threading.Event()
    inbox._reply = lambda message: endless.wait()
    inbox.store_message(greeting(cfg))
    try:
        with pytest.raises(StartedAfresh):
            inbox.get_messages_legacy(is_reply=True)
    finally:
        endless.set()
    assert inbox._ask_for_run.call_count == 3


def test_an_idle_site_starts_afresh_only_once_its_run_has_ended(inbox, cfg):
    assert inbox._next(Mock(side_effect=[None] * 5 + ["first"])) == "first"
    inbox.store_message(greeting(cfg))
    assert inbox._next(Mock(side_effect=[None, None, "second"])) == "second"
    with pytest.raises(StartedAfresh):
        inbox._next(lambda: None)


def status(code):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(code))


def invoke(*errors):
    waiting = list(errors)

    def call(request):
        if waiting:
            raise waiting.pop(0)
        return request

    return supernode._Retries().invoke(call, "answer")


def test_a_site_outlasts_every_transport_error_and_says_so_once(monkeypatch, said):
    monkeypatch.setattr(supernode, "RETRY_SECONDS", 0)
    errors = [
        httpx.ReadError(str(ssl.SSLEOFError("[SSL: UNEXPECTED_EOF_WHILE_READING] EOF occurred"))),
        httpx.ConnectTimeout("_ssl.c:989: The handshake operation timed out"),
        httpx.ConnectError("certificate verify failed"),
        httpx.ProxyError("503"),
        *map(status, (502, 503, 504)),
    ]
    assert invoke(*errors * 50) == "answer"
    assert len(said.messages) == 2 and "is back" in said.messages[1]


def test_a_refusal_is_not_retried():
    with pytest.raises(RunNotRunningException):
        invoke(status(403))
    with pytest.raises(httpx.HTTPStatusError):
        invoke(status(401))
