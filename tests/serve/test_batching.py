import asyncio
import threading

import pytest
import torch
from fastapi.testclient import TestClient

from athena.serve import Limits, create_app
from athena.serve.batching import Batcher
from athena.serve.limits import QueueFullError
from tests.serve.support import (
    BLACK_PNG,
    WHITE_PNG,
    build_brightness_classifier,
    create_async_client,
    get_labels,
    wait_for_metric,
)


def post_while_model_is_blocked(bodies, *, waiting_count, on_call, **limits):
    """Block the model on one request, send `bodies`, and release it when `waiting_count` of them are queued."""
    is_released = threading.Event()
    is_blocked = threading.Event()

    def block_model(images):
        is_blocked.set()
        is_released.wait(30)
        on_call(images)

    async def post_all():
        async with create_async_client(app) as client:
            first_request = asyncio.create_task(client.post("/predict", content=BLACK_PNG))
            await asyncio.to_thread(is_blocked.wait, 30)
            requests = [asyncio.create_task(client.post("/predict", content=body)) for body in bodies]
            await wait_for_metric(client, f"athena_waiting_requests {waiting_count}.0")
            is_released.set()
            responses = await asyncio.gather(*requests)
            assert (
                get_labels(await first_request) == get_labels(await client.post("/predict", content=BLACK_PNG)) == [0]
            )
            return responses

    is_released.set()
    app = create_app(build_brightness_classifier(block_model), limits=Limits(**limits))
    is_released.clear()
    is_blocked.clear()
    return asyncio.run(post_all())


def test_concurrent_requests_share_a_batch_and_excess_gets_503():
    batch_sizes = []
    responses = post_while_model_is_blocked(
        [WHITE_PNG, BLACK_PNG] * 40,
        waiting_count=8,
        on_call=lambda images: batch_sizes.append(len(images)),
        max_queue=9,
    )
    assert [response.status_code for response in responses] == [200] * 8 + [503] * 72
    assert [get_labels(response) for response in responses[:8]] == [[1], [0]] * 4
    assert batch_sizes[-3:] == [1, 8, 1]


def test_image_on_which_model_fails_gets_422_for_its_request_alone():
    def fail_on_white_image(images):
        if (images.flatten(1) == 1).all(1).any():
            raise ZeroDivisionError("a secret detail")

    bodies = [BLACK_PNG, WHITE_PNG, BLACK_PNG, BLACK_PNG, WHITE_PNG]
    responses = post_while_model_is_blocked(bodies, waiting_count=5, on_call=fail_on_white_image)
    assert [response.status_code for response in responses] == [200, 422, 200, 200, 422]
    assert "secret" not in responses[1].text


def test_model_that_fails_on_every_image_gets_500():
    errors = []

    def raise_pending_error(images):
        for error in errors:
            raise error

    client = TestClient(create_app(build_brightness_classifier(raise_pending_error)), raise_server_exceptions=False)
    errors.append(OSError("the device is lost"))
    assert client.post("/predict", content=BLACK_PNG).status_code == 500


def test_batcher_bounds_waiting_images_and_skips_cancelled_requests():
    batch_sizes = []

    async def submit_requests():
        batcher = Batcher(lambda images: batch_sizes.append(len(images)) or images.tolist(), 4, 5)
        cancelled, completed = (asyncio.create_task(batcher.submit_images(torch.full((2,), value))) for value in (1, 2))
        await asyncio.sleep(0)
        with pytest.raises(QueueFullError):
            batcher.require_capacity(2)
        cancelled.cancel()
        assert await completed == [2, 2]
        batcher.require_capacity(64)  # an empty queue accepts any request

    asyncio.run(submit_requests())
    assert batch_sizes == [2]
