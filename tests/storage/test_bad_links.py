"""A bucket behind a link that throttles, is silent or is slow, and in a forked child."""

import socket
import socketserver
import sys
import threading
from contextlib import suppress

import pytest

from relume._storage import UnreachableError, open_storage
from tests.support import processes

pytestmark = pytest.mark.slow
SLOW_DOWN = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@pytest.fixture
def link(s3, monkeypatch):
    """A relay to the server. Its `admit` sees each connection first, and says whether to pass it on."""

    def carry(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def handle(client, *arguments):
        if relay.admit(client):
            with socket.create_connection(s3.address.split(":")) as server:
                threading.Thread(target=carry, args=(client, server), daemon=True).start()
                carry(server, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as relay:
        relay.daemon_threads = True
        for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{relay.server_address[1]}")
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        yield relay
        relay.shutdown()


def test_throttling_is_waited_out(s3, link):
    refusals = [SLOW_DOWN] * 8

    def admit(client):
        if refusals:
            client.recv(1 << 16)
            client.sendall(refusals.pop())
            return False
        return True

    link.admit = admit
    assert open_storage(s3.url, timeout_s=60).list("commits") == {}
    assert not refusals


def test_a_server_that_never_answers_is_given_up(s3, link):
    link.admit = lambda client: client.makefile("rb").read() is None
    with pytest.raises(UnreachableError):
        open_storage(s3.url, timeout_s=2).list("commits")


def test_an_upload_may_take_longer_than_a_question(s3, link):
    def admit(client):
        link.admit = lambda client: False  # so a second try can't be what succeeds
        return not threading.Event().wait(3)

    link.admit = admit
    open_storage(s3.url, timeout_s=8).put("data/file", bytes(1 << 20))
    link.admit = lambda client: True
    assert open_storage(s3.url).list("data") == {"data/file": 1 << 20}


def test_a_forked_child_gets_an_error_that_names_the_way_out(s3):
    program = "import os, sys, relume; relume.checkpoints(sys.argv[1])\n"
    program += "os.wait() if os.fork() else relume.checkpoints(sys.argv[1])"
    assert 'get_context("spawn")' in processes.run([sys.executable, "-c", program, s3.url])[1]
