"""athena serve"""

import os
from pathlib import Path
from typing import Any

import click

from athena.cli import options
from athena.core.errors import AthenaError

_LIMIT_NAMES = ("max_bytes", "max_images", "max_pixels", "max_queue", "batch_size")


@click.command()
@options.add_model_options
@click.option("--strategy", help="The ensemble's strategy.  [default: the zoo's]")
@click.option("--host", default="127.0.0.1", help="Any but a loopback address requires a key in ATHENA_API_KEY.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535))
@click.option("--scores", is_flag=True, help="Return probabilities. They make extraction and attacks cheaper.")
@click.option("--top-k", type=int, help="With --scores: return only this many of the highest probabilities.")
@click.option("--decimals", type=int, help="With --scores: round to this many decimal places.")
@click.option("--noise", default=0.0, help="With --scores: the standard deviation of noise on the log-probabilities.")
@click.option("--query-budget", type=int, help="The total number of images that one client address may send.")
@click.option("--monitor", metavar="DATA", help="Refuse clients whose queries are anomalous relative to these images.")
@click.option(
    "--early-stop", is_flag=True, help="Stop votes early. Latency is lower, but reveals how close a vote was."
)
@click.option("--max-bytes", type=int, help="The maximum size of a request body.  [default: 10 MiB]")
@click.option("--max-images", type=int, help="The maximum number of images in a request.  [default: 64]")
@click.option("--max-pixels", type=int, help="The maximum number of pixels in a request.  [default: 50 million]")
@click.option("--max-queue", type=int, help="The maximum number of requests in progress.  [default: 64]")
@click.option("--batch-size", type=int, help="The number of images to which requests are batched.  [default: 64]")
def serve(strategy: str | None, host: str, port: int, scores: bool, monitor: str | None, **arguments: Any) -> None:
    """Serve a saved zoo or any other model over HTTP: POST /predict, and GET /health, /metrics and /openapi.json."""
    from athena.cli.loading import open_model
    from athena.data import load_data
    from athena.output_defenses import Monitor, OutputPostprocessor
    from athena.serve import Limits
    from athena.serve import serve as run_server

    limits = Limits(**{name: arguments[name] for name in _LIMIT_NAMES if arguments[name] is not None})
    postprocessor = OutputPostprocessor(
        labels_only=not scores, top_k=arguments["top_k"], decimals=arguments["decimals"], noise=arguments["noise"]
    )
    if not scores and postprocessor != OutputPostprocessor(labels_only=True):
        raise AthenaError("--top-k, --decimals and --noise limit the probabilities, so they require --scores.")
    opened_model = open_model(arguments)
    model = opened_model.get_variant(strategy)
    ensemble_view, shape = opened_model.get_deployable(strategy)
    run_server(
        model if getattr(model, "shape", None) else ensemble_view,
        host=host,
        port=port,
        api_key=os.environ.get("ATHENA_API_KEY"),
        limits=limits,
        scores=postprocessor,
        query_budget=arguments["query_budget"],
        monitor=Monitor(load_data(monitor, "test", shape=shape)) if monitor else None,
        early_stop=arguments["early_stop"],
        name=Path(arguments["source"]).name,
    )
