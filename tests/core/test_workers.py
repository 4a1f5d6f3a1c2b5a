import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch

from athena import AthenaError
from athena.core import workers
from athena.core.progress import ignore_progress
from athena.core.workers import Workers
from tests.support import ROOT
from tests.zoo.support import snapshot_weight_files, train_tiny_zoo

TWO_PROCESSES = Workers([torch.device("cpu")] * 2, 1)


def test_two_processes_train_the_same_zoo_as_one_with_a_closure_as_transformation(tmp_path, monkeypatch):
    set_num_threads = torch.set_num_threads
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda thread_count: set_num_threads(1))
    contents = []
    for worker_count in (1, 2):
        directory = tmp_path / str(worker_count)
        train_tiny_zoo(directory, workers=worker_count, transforms=["noise_gaussian", lambda images: 1 - images])
        contents.append({name: content for name, (content, _) in snapshot_weight_files(directory).items()})
    assert contents[0] == contents[1] and len(contents[0]) == 3


def test_a_dead_worker_process_raises_athena_error():
    with pytest.raises(AthenaError, match="worker process died"):
        list(TWO_PROCESSES.run(lambda *arguments: os._exit(1), [1, 2], None, ignore_progress))


def test_unpicklable_jobs_run_in_the_calling_process():
    results = TWO_PROCESSES.run(lambda *arguments: os.getpid(), [threading.Lock()] * 2, None, ignore_progress)
    assert [pid for _, pid in results] == [os.getpid()] * 2


@pytest.mark.parametrize(("device", "expected_threads", "expected_gpus"), [("cpu", 8, 0), ("cuda", 4, 1)])
def test_a_ray_task_reserves_a_core_for_each_thread_and_reuses_its_worker(
    device, expected_threads, expected_gpus, monkeypatch
):
    ray = MagicMock()
    ray.nodes.return_value = [
        {"Alive": True, "Resources": resources} for resources in ({"CPU": 16}, {"CPU": 4, "GPU": 1})
    ]
    ray.wait.side_effect = lambda references: (references, [])
    monkeypatch.setattr(workers, "connect_to_ray", lambda address: nullcontext(ray))
    list(Workers([torch.device(device)], 8, "address").run(print, ["job"], None, ignore_progress))
    options = ray.remote.call_args.kwargs
    assert (options["num_cpus"], options["num_gpus"], options["max_calls"]) == (expected_threads, expected_gpus, 0)
    assert ray.remote()().remote.call_args.args[4] == expected_threads


def test_two_ray_nodes_match_local_results_when_one_is_killed(tmp_path):
    """Ray probes external addresses when it starts, so it runs in a network namespace that has only loopback."""
    unshare_command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare_command, "true"], capture_output=True).returncode:
        pytest.skip("no permission to create a network namespace")
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
    }
    command = [*unshare_command, sys.executable, "-m", "tests.core.cluster_trial", tmp_path]
    with tempfile.TemporaryDirectory() as short_directory:  # Ray's socket paths must fit 107 bytes
        environment |= {"RAY_TMPDIR": short_directory, "HOME": short_directory}
        result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr[-3000:]
