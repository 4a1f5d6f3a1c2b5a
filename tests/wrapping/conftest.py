import pytest


@pytest.fixture(autouse=True)
def fake_served_latency(monkeypatch):
    """Make the served latency one second for each member, which also saves the compilation."""
    for module in ("members", "pipeline"):
        monkeypatch.setattr(
            f"athena.wrapping.{module}.measure_served_latency",
            lambda model, image: float(len(getattr(model, "members", [model]))),
        )
