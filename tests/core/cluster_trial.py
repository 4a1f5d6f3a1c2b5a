"""Run by test_workers inside a network namespace: training and evaluation on two nodes, one of which is killed."""

import fcntl
import os
import socket
import struct
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
from ray.cluster_utils import Cluster

import athena
from athena.networks import small_cnn
from tests.support import build_linear_problem, compute_boundary_distance

output_directory = Path(sys.argv[1])
assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
with socket.socket() as handle:
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running

node_options = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
health_check_options = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}
head_options = {"include_dashboard": False, "_system_config": health_check_options}
cluster = Cluster(initialize_head=True, head_node_args=node_options | head_options)
failing_node = cluster.add_node(
    **node_options | {"node_ip_address": "127.0.0.2"}
)  # the driver joins the node with its own address


def create_network(shape, classes):
    """On the failing node, a job records that it has started and then waits to be killed."""
    if str(os.getppid()) == failing_raylet_pid:
        (output_directory / "started").touch()
        time.sleep(600)
    return small_cnn(shape, classes)


def kill_failing_node():
    while not (output_directory / "started").exists():
        time.sleep(0.05)
    for process in [
        *psutil.Process(int(failing_raylet_pid)).children(recursive=True),
        psutil.Process(int(failing_raylet_pid)),
    ]:
        process.kill()


failing_raylet_pid = str(failing_node.all_processes["raylet"][0].process.pid)
threading.Thread(target=kill_failing_node, daemon=True).start()
data = athena.load_data("digits")[:300]
options = {"transforms": ["rotate90", "noise_gaussian", "filter_median"], "network": create_network, "epochs": 1}
athena.train_zoo(data, out=output_directory / "ray", ray=cluster.address, **options)
athena.train_zoo(data, out=output_directory / "local", **options)
file_contents = [
    {path.name: path.read_bytes() for path in (output_directory / name).glob("[!.]*")} for name in ("ray", "local")
]
assert (output_directory / "started").exists() and file_contents[0] == file_contents[1] and len(file_contents[0]) == 5

model, images, labels = build_linear_problem(class_count=3, image_count=200)
settings = {"threat": athena.Threat("linf", 0.015), "effort": "quick", "state_directory": output_directory / "steps"}
result = athena.evaluate(model, (images, labels), ray=cluster.address, **settings)
expected_robust = compute_boundary_distance(model, images, labels, "linf") > 0.015
assert result.correct.bool().equal(expected_robust) and result.robust_accuracy == float(expected_robust.double().mean())
resumed = athena.evaluate(model, (images, labels), ray="never joined, as every shard is saved", **settings)
assert torch.equal(resumed.adversarial, result.adversarial)
os._exit(0)  # exiting the PID namespace ends the cluster's processes
