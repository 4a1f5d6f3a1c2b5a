"""Fixtures for tests of code that calls `compile_model`."""

import pytest

from athena.core.errors import AthenaError


@pytest.fixture(scope="module", autouse=True)
def disable_onnx_runtime():
    """Save the seconds that each compilation spends on exporting to ONNX."""

    def raise_unavailable():
        raise AthenaError("ONNX Runtime is disabled in this test.")

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("athena.ensemble.onnx_runtime.require_runtime", raise_unavailable)
        yield
