"""Helpers of the server tests."""

import asyncio

import httpx
import torch

from athena.classifiers import SingleModelClassifier
from athena.core.image_io import to_png
from tests.support import FunctionModule

BLACK_PNG = to_png(torch.zeros(1, 2, 2))
WHITE_PNG = to_png(torch.ones(1, 2, 2))


def get_labels(response):
    assert response.status_code == 200, response.text
    return [prediction["label"] for prediction in response.json()["predictions"]]


def build_brightness_classifier(on_call=lambda images: None):
    """Return a classifier of 2x2 images that predicts 1 for bright ones, and passes each batch to `on_call`."""

    def compute_logits(images):
        on_call(images)
        brightness = images.mean((1, 2, 3)) - 0.5
        return torch.stack([-brightness, brightness], 1)

    return SingleModelClassifier(FunctionModule(compute_logits), shape=(1, 2, 2))


BRIGHTNESS_NETWORK = build_brightness_classifier().model


def create_async_client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


async def wait_for_metric(client, line):
    async with asyncio.timeout(30):
        while line not in (await client.get("/metrics")).text:
            await asyncio.sleep(0.01)
