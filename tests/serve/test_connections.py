"""Tests over real sockets, against servers that they start on 127.0.0.1."""

import io
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import httpx
import pytest
import uvicorn
from PIL import Image

from athena.core.image_io import to_pixels, to_png
from athena.serve import Limits, serve
from tests.serve.support import BLACK_PNG, build_brightness_classifier, get_labels

TIMEOUT_SECONDS = 30


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def build_request_head(content_length, extra_header=""):
    return (
        f"POST /predict HTTP/1.1\r\nHost: localhost\r\n{extra_header}Content-Length: {content_length}\r\n\r\n".encode()
    )


class LocalServer:
    """`serve` in a thread, on a free port. `cleanup` closes the connections and stops it."""

    def __init__(self, cleanup, monkeypatch, limits):
        def create_server(app, **settings):
            self.server = uvicorn.Server(uvicorn.Config(app, log_config=None, **settings))

        monkeypatch.setattr("uvicorn.run", create_server)
        serve(build_brightness_classifier(), port=0, limits=limits)
        thread = threading.Thread(target=self.server.run)
        thread.start()
        self.cleanup = cleanup
        cleanup.callback(thread.join, TIMEOUT_SECONDS)
        cleanup.callback(setattr, self.server, "should_exit", True)
        wait_until(lambda: self.server.started)
        self.port = self.server.servers[0].sockets[0].getsockname()[1]
        client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=TIMEOUT_SECONDS, trust_env=False)
        self.client = cleanup.enter_context(client)

    def send_bytes(self, content):
        connection = self.cleanup.enter_context(socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS))
        connection.sendall(content)
        return connection

    def wait_for_status_count(self, status, count):
        wait_until(lambda: f'athena_requests_total{{status="{status}"}} {count}.0' in self.client.get("/metrics").text)


@pytest.fixture
def start_server(monkeypatch):
    with ExitStack() as cleanup:
        yield lambda **limits: LocalServer(cleanup, monkeypatch, Limits(**limits))


def test_stalled_uploads_take_no_queue_slots(start_server):
    server = start_server()
    for _ in range(70):
        server.send_bytes(build_request_head(1000) + b"x")
    wait_until(lambda: len(server.server.server_state.tasks) == 70)
    assert get_labels(server.client.post("/predict", content=BLACK_PNG)) == [0]


def test_oldest_stalled_upload_is_evicted_when_buffers_are_full(start_server):
    server = start_server(max_bytes=1000, max_queue=2)
    oldest_connection = server.send_bytes(build_request_head(1000) + b"x" * 999)
    wait_until(lambda: len(server.server.server_state.tasks) == 1)
    server.send_bytes(build_request_head(1000) + b"x" * 999)
    wait_until(lambda: len(server.server.server_state.tasks) == 2)
    assert get_labels(server.client.post("/predict", content=BLACK_PNG)) == [0]
    server.wait_for_status_count(408, 1)
    assert oldest_connection.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_idle_and_stalled_connections_are_closed(start_server):
    server = start_server(read_seconds=1)
    silent = server.send_bytes(b"")
    partial_head = server.send_bytes(b"POST /predict HTTP/1.1\r\nHo")
    partial_body = server.send_bytes(build_request_head(1000) + b"x")
    reused = server.send_bytes(build_request_head(len(BLACK_PNG)) + BLACK_PNG)
    server.wait_for_status_count(200, 1)
    reused.sendall(b"POST /pre")
    status_lines = [
        connection.makefile("rb").read()[:12] for connection in (silent, partial_head, partial_body, reused)
    ]
    assert status_lines == [b"", b"", b"HTTP/1.1 408", b"HTTP/1.1 200"]


def test_large_uploads_are_bounded_delay_no_small_one_and_are_cancelled_when_abandoned(start_server, monkeypatch):
    file = io.BytesIO()
    Image.new("1", (7000, 7000)).save(file, "PNG")
    large_png = file.getvalue()
    large_decodings = []
    is_released = threading.Event()

    def block_on_large_image(image, shape):
        if image.width == 7000:
            large_decodings.append(image.size)
            is_released.wait(TIMEOUT_SECONDS)
        return to_pixels(Image.new("L", (2, 2)), shape)

    monkeypatch.setattr("athena.serve.decoding.to_pixels", block_on_large_image)
    server = start_server(max_queue=50)
    server.cleanup.callback(is_released.set)
    connections = [server.send_bytes(build_request_head(len(large_png)) + large_png) for _ in range(30)]
    server.wait_for_status_count(503, 5)
    assert get_labels(server.client.post("/predict", content=BLACK_PNG)) == [0]
    for connection in connections:
        connection.close()
    server.wait_for_status_count(499, 25)
    is_released.set()
    assert get_labels(server.client.post("/predict", content=large_png)) == [0]
    assert len(large_decodings) == 2


def test_command_ignores_web_concurrency_and_finishes_requests_on_sigterm(zoo, digits):
    command = [sys.executable, "-m", "athena", "serve", zoo.directory, "--port", "0"]
    png = to_png(digits.images[0])
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"WEB_CONCURRENCY": "4"}
    ) as server:
        try:
            line = next(line for line in server.stderr if "running on http://127.0.0.1:" in line)
            port = int(line.split("127.0.0.1:")[1].split()[0])
            with socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS) as connection:
                connection.sendall(build_request_head(len(png), "Expect: 100-continue\r\n"))
                assert b"100 Continue" in connection.recv(1000)
                server.send_signal(signal.SIGTERM)
                time.sleep(0.3)
                connection.sendall(png)
                assert b'"label":0' in connection.makefile("rb").read()
            assert "shutdown complete" in server.stderr.read()
        finally:
            server.kill()
