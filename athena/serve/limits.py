"""The server's limits, and the error by which a request is refused."""

from dataclasses import asdict, dataclass

from athena.core.errors import require_counts


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Limits on requests and on the server's queue.

    Attributes:
        max_bytes: The size of a request body.
        max_images: The number of images in a request.
        max_pixels: The total number of pixels in a request's image files.
        max_queue: The number of completely received requests in progress.
        batch_size: The number of images to which concurrent requests are batched.
        read_seconds: The timeout for receiving a request's headers, and again for its body.
        wait_seconds: The time that the model may need for all waiting images, estimated from a full pass.

    Raises:
        AthenaError: If a value is not a positive integer.
    """

    max_bytes: int = 10 * 2**20
    max_images: int = 64
    max_pixels: int = 50_000_000
    max_queue: int = 64
    batch_size: int = 64
    read_seconds: int = 30
    wait_seconds: int = 30

    def __post_init__(self) -> None:
        require_counts(**asdict(self))


class HTTPError(Exception):
    """A refusal with the HTTP `status`, the message `detail` for the client, and response `headers`."""

    def __init__(self, status: int, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = headers


class QueueFullError(HTTPError):
    """The server is overloaded, and the client should retry."""

    def __init__(self) -> None:
        super().__init__(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
