"""An HTTP server for a classifier. It requires the `serve` extra."""

from athena.core.errors import import_optional_dependency

for _module in ("fastapi", "uvicorn", "prometheus_client", "python_multipart"):
    import_optional_dependency(_module, "serve")

from athena.serve.app import create_app, serve  # noqa: E402
from athena.serve.limits import Limits  # noqa: E402

__all__ = ["Limits", "create_app", "serve"]
