"""The server on loopback: throughput for each CPU second, beside an earlier release, and behavior under overload."""

import asyncio
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import httpx

import athena
from athena.core.image_io import to_png

CHECKOUT = Path(__file__).parents[2]


@contextmanager
def start_server(checkout, zoo):
    """Yield the port of a server for `zoo` that runs the code in `checkout`."""
    command = [sys.executable, "-m", "athena", "serve", zoo.resolve(), "--port", "0"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, cwd=checkout, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(int(match[1]) for line in process.stderr if (match := re.search(r"127.0.0.1:(\d+)", line)))
        finally:
            process.terminate()


async def send_requests(port, files, seconds):
    """Return the response counts by status, with one client for each of `files`. Raw sockets keep the clients cheap."""
    status_counts = Counter()
    deadline = time.perf_counter() + seconds

    async def run_client(file):
        request = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(file), file)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while time.perf_counter() < deadline:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            status = int(head[9:12])
            status_counts[status] += 1
            await asyncio.sleep(0.1 if status == 503 else 0)
        writer.close()

    await asyncio.gather(*map(run_client, files))
    return status_counts


def read_metric(port, name):
    metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    return float(re.search(rf"^{name} (\S+)", metrics, re.MULTILINE)[1])


def measure_throughput(port, files, seconds):
    """Return the successful requests for each CPU second of the server process."""
    start_cpu_seconds = read_metric(port, "process_cpu_seconds_total")
    status_counts = asyncio.run(send_requests(port, files, seconds))
    return status_counts[200] / (read_metric(port, "process_cpu_seconds_total") - start_cpu_seconds)


@click.command(help=__doc__)
@click.argument("zoo", type=Path)
@click.option("--baseline", type=Path, help="A checkout of an earlier release, which must be able to open ZOO.")
@click.option("--seconds", default=3.0, help="The duration of each measurement.")
@click.option("--rounds", default=3, help="The number of alternating measurements, of which the median is shown.")
def main(zoo, baseline, seconds, rounds):
    files = [to_png(image) for image in athena.load_data("fashion-mnist", "test")[:640].images]
    checkouts = {"current": CHECKOUT} | ({"baseline": baseline.resolve()} if baseline else {})
    with ExitStack() as stack:
        ports = {name: stack.enter_context(start_server(checkout, zoo)) for name, checkout in checkouts.items()}
        for client_count in (1, 32):
            throughputs = {name: [] for name in ports}
            for name in rounds * list(ports):
                throughputs[name].append(measure_throughput(ports[name], files[:client_count], seconds))
            medians = {name: statistics.median(values) for name, values in throughputs.items()}
            summary = ", ".join(f"{name} {median:.0f}" for name, median in medians.items())
            ratio = f" ({medians['current'] / medians['baseline']:.2f}x)" if baseline else ""
            print(f"{client_count} clients, requests for each CPU second: {summary}{ratio}")
        for name, port in ports.items():
            status_counts = asyncio.run(send_requests(port, files, seconds))
            megabytes = read_metric(port, "process_resident_memory_bytes") / 1e6
            print(f"{len(files)} clients, {name}: {dict(status_counts)} by status, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
