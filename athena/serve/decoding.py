"""Decoding a request body to images, at a bounded cost to other requests."""

import asyncio
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError, model_validator
from python_multipart import FormParser
from python_multipart.multipart import parse_options_header
from torch import Tensor

from athena.core.errors import AthenaError
from athena.core.image_io import Shape, to_pixels
from athena.core.inputs import as_images
from athena.data.image_directories import DECODING_ERRORS, open_image
from athena.serve.limits import HTTPError, Limits, QueueFullError

_MAX_INLINE_BYTES = 2**14
_MAX_INLINE_PIXELS = 2**16
# Other codecs can be slow for a file of any size, so they never run on the event loop.
_INLINE_FORMATS = ("PNG", "JPEG")
_MAX_MEDIUM_BYTES = 2**20
_MAX_MEDIUM_PIXELS = 2**22


class JSONRequest(BaseModel):
    """A JSON request body, with exactly one of the two fields."""

    model_config = ConfigDict(extra="forbid")

    images: list[Base64Bytes] | None = Field(default=None, description="Image files, in base64.", fail_fast=True)
    pixels: list[object] | None = Field(default=None, description="One image or a batch, as nested lists in [0,1].")

    @model_validator(mode="after")
    def _require_one_field(self) -> Self:
        if (self.images is None) == (self.pixels is None):
            raise ValueError("give either 'images' or 'pixels'")
        return self


class _DecodingLimitError(Exception):
    """The request is too expensive for this size class."""


class RequestDecoder:
    """Decodes request bodies to images of `shape`, within `limits`, in one of three size classes.

    A small request is decoded on the event loop, since a thread switch costs more than the decoding. Medium and large
    requests have one thread each: a large request delays only other large ones, and one at a time is in memory at its
    full size. Large requests may take only half of the queue.
    """

    def __init__(self, shape: Shape, limits: Limits) -> None:
        self._shape = shape
        self._limits = limits
        self._medium_executor = ThreadPoolExecutor(1, "athena-decoder")
        self._large_executor = ThreadPoolExecutor(1, "athena-large-decoder")
        self._large_request_count = 0

    async def decode_request(self, body: bytes, content_type: str) -> Tensor:
        """Return the images [N,C,H,W] in [0,1] in a request `body`. Cancellation discards work that has not started.

        Raises:
            HTTPError: If the body is malformed or exceeds a limit, or too many large requests are waiting.
        """
        run_in_executor = asyncio.get_running_loop().run_in_executor
        if len(body) <= _MAX_INLINE_BYTES:
            with suppress(_DecodingLimitError):
                return self._decode_body(body, content_type, _MAX_INLINE_PIXELS, _INLINE_FORMATS)
        if len(body) <= _MAX_MEDIUM_BYTES:
            with suppress(_DecodingLimitError):
                return await run_in_executor(
                    self._medium_executor, self._decode_body, body, content_type, _MAX_MEDIUM_PIXELS
                )
        if 2 * self._large_request_count >= self._limits.max_queue:
            raise QueueFullError
        self._large_request_count += 1
        try:
            return await run_in_executor(
                self._large_executor, self._decode_body, body, content_type, self._limits.max_pixels
            )
        finally:
            self._large_request_count -= 1

    def _decode_body(self, body: bytes, content_type: str, max_pixels: int, formats: Sequence[str] = ()) -> Tensor:
        """Return the images in `body`, or raise `_DecodingLimitError` beyond `max_pixels` or outside `formats`."""
        try:
            if content_type.lower().startswith("multipart/"):
                files = _parse_multipart(body, content_type, self._limits.max_images)
            elif not content_type.lower().startswith("application/json"):
                files = [body]
            else:
                request = JSONRequest.model_validate_json(body)
                if request.images is None:
                    images = as_images(request.pixels, shape=self._shape)
                    self._check_image_count(len(images))
                    return images
                files = request.images
            return self._decode_files(files, max_pixels, formats)
        except ValidationError as error:
            problem = error.errors()[0]
            location = ".".join(map(str, problem["loc"]))[:100] or "body"
            raise HTTPError(422, f"{location}: {problem['msg']}") from error
        except AthenaError as error:
            raise HTTPError(422, str(error)) from error

    def _decode_files(self, files: Sequence[bytes], max_pixels: int, formats: Sequence[str]) -> Tensor:
        """Return the images in `files`. The size of each is checked from its header, before it is decoded."""
        self._check_image_count(len(files))
        pixel_limit_message = f"The images have more than {self._limits.max_pixels} pixels in total."
        arrays = []
        pixel_count = 0
        for number, content in enumerate(files, 1):
            try:
                with open_image(io.BytesIO(content)) as image:
                    pixel_count += image.width * image.height
                    if pixel_count > self._limits.max_pixels:
                        raise HTTPError(413, pixel_limit_message)
                    if pixel_count > max_pixels or (formats and image.format not in formats):
                        raise _DecodingLimitError
                    arrays.append(to_pixels(image, self._shape))
            except Image.DecompressionBombError as error:
                raise HTTPError(413, pixel_limit_message) from error
            except DECODING_ERRORS as error:
                raise HTTPError(422, f"Image {number} is damaged, or in an unsupported format.") from error
        return torch.from_numpy(np.stack(arrays) / np.float32(255))

    def _check_image_count(self, image_count: int) -> None:
        if not 0 < image_count <= self._limits.max_images:
            message = f"A request must have from 1 to {self._limits.max_images} images, got {image_count}."
            raise HTTPError(413 if image_count else 422, message)


def _parse_multipart(body: bytes, content_type: str, max_files: int) -> list[bytes]:
    """Return the files in a multipart `body`. Starlette's parser would drop a truncated last part without an error."""
    files: list[bytes] = []
    is_complete = False

    def add_file(file: Any) -> None:
        if len(files) == max_files:
            raise HTTPError(413, f"A request must have at most {max_files} images.")
        files.append(file.file_object.getvalue())

    def reject_field(field: Any) -> None:
        raise HTTPError(422, f"Part {len(files) + 1} has no filename. Send each image as a file: curl -F files=@PATH.")

    def mark_complete() -> None:
        nonlocal is_complete
        is_complete = True

    try:
        FormParser(
            "multipart/form-data",
            on_field=reject_field,
            on_file=add_file,
            on_end=mark_complete,
            boundary=parse_options_header(content_type)[1][b"boundary"],
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        ).write(body)
    except (ValueError, LookupError) as error:
        raise HTTPError(422, "The request body is not valid multipart/form-data.") from error
    if not is_complete:
        raise HTTPError(422, "The multipart body is truncated: its closing boundary is missing.")
    return files
