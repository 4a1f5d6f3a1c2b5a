"""Handling of slow, stalled and disconnected clients."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from athena.serve.limits import HTTPError, Limits

_CLIENT_CLOSED_REQUEST = 499  # never sent, but counted in the metrics


class BodyReader:
    """Reads request bodies within `limits`.

    An incomplete upload takes no slot in the queue. Incomplete uploads together may hold as many bytes as a full queue;
    beyond that the oldest ones time out early. So stalled clients can't exclude others.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._bodies: dict[asyncio.Timeout, bytearray] = {}
        self._byte_count = 0

    async def read_body(self, request: Request) -> bytes:
        """Return the complete body of `request`.

        Raises:
            HTTPError: If the body is too large or too slow, or the client disconnects.
        """
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        timeout = asyncio.timeout(self._limits.read_seconds)
        self._bodies[timeout] = body
        try:
            async with timeout:
                async for chunk in request.stream():
                    if timeout not in self._bodies:
                        raise TimeoutError
                    body += chunk
                    self._byte_count += len(chunk)
                    self._check_size(len(body))
                    self._evict_oldest_uploads()
        except TimeoutError as error:
            raise HTTPError(408, "The request body took too long to arrive.", {"Connection": "close"}) from error
        except ClientDisconnect as error:
            raise HTTPError(_CLIENT_CLOSED_REQUEST, "The client disconnected.") from error
        finally:
            self._byte_count -= len(self._bodies.pop(timeout, b""))
        return bytes(body)

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_bytes:
            raise HTTPError(413, f"The request body is larger than {self._limits.max_bytes} bytes.")

    def _evict_oldest_uploads(self) -> None:
        while self._byte_count > self._limits.max_queue * self._limits.max_bytes:
            timeout = next(iter(self._bodies))
            self._byte_count -= len(self._bodies.pop(timeout))
            if not timeout.expired():
                timeout.reschedule(0)


async def run_until_disconnect[T](work: Awaitable[T], request: Request) -> T:
    """Return the result of `work`, which is cancelled if the client of the completely read `request` disconnects.

    Raises:
        HTTPError: If the client disconnects.
    """

    async def cancel_on_disconnect() -> None:
        if (await request.receive())["type"] == "http.disconnect":
            timeout.reschedule(0)

    timeout = asyncio.timeout(None)
    watcher = asyncio.create_task(cancel_on_disconnect())
    try:
        async with timeout:
            return await work
    except TimeoutError as error:
        raise HTTPError(_CLIENT_CLOSED_REQUEST, "The client disconnected.") from error
    finally:
        watcher.cancel()


def build_http_protocol(idle_seconds: float) -> type[asyncio.Protocol]:
    """Return uvicorn's HTTP protocol, extended to close a connection with no complete request for `idle_seconds`.

    uvicorn's own keep-alive timer starts only after a response, and stops at the first byte that follows.
    """

    class IdleTimeoutProtocol(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self._start_idle_timer()

        def on_response_complete(self) -> None:
            self._idle_timer.cancel()
            self._start_idle_timer()
            super().on_response_complete()

        def connection_lost(self, error: Exception | None) -> None:
            self._idle_timer.cancel()
            super().connection_lost(error)

        def _start_idle_timer(self) -> None:
            self._idle_timer: Any = self.loop.call_later(idle_seconds, self._close_if_idle)

        def _close_if_idle(self) -> None:
            # Writing is paused while the client doesn't read its responses.
            if self.cycle is None or self.cycle.response_complete or self.flow.write_paused:
                self.transport.abort()
            else:
                self._start_idle_timer()

    return IdleTimeoutProtocol
