"""Running independent jobs in this process, on every core or GPU, or on a Ray cluster. Jobs write no files."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import loky
import numpy as np
import torch

from athena.core.errors import AthenaError, import_optional_dependency
from athena.core.progress import ProgressCallback, ignore_progress

type JobFunction[Job, Shared, Result] = Callable[[Job, Shared, torch.device, ProgressCallback], Result]
"""Runs one job with the shared data on a device, and reports its progress."""

_MAX_RAY_RETRIES = 10
_PROGRESS_INTERVAL_SECONDS = 0.5
_IDLE_PROCESS_TIMEOUT_SECONDS = 20
_worker_state: dict[str, Any] = {}


class _Assignment(NamedTuple):
    job: Any
    executor: Any
    device: torch.device


@dataclass(frozen=True)
class Workers:
    """Where jobs run.

    Attributes:
        devices: One entry for each local process, which runs one job at a time.
        thread_count: The number of CPU threads of each job.
        ray: The address of a Ray cluster to use instead. If the first device is a GPU, each job gets one there.
    """

    devices: Sequence[torch.device]
    thread_count: int
    ray: str | None = None

    def run[Job, Shared, Result](
        self,
        function: JobFunction[Job, Shared, Result],
        jobs: Sequence[Job],
        shared: Shared,
        update_progress: ProgressCallback,
    ) -> Iterator[tuple[Job, Result]]:
        """Run `function` on every job. Jobs that can't be pickled run in this process.

        Args:
            function: Runs one job.
            jobs: The jobs, which start in this order.
            shared: Data that all jobs read. It is sent to each process once.
            update_progress: Receives the progress of all jobs.

        Yields:
            Each job with its result, in the order of completion.

        Raises:
            AthenaError: If a worker process dies, or the cluster is unreachable or fails.
        """
        if self.ray is not None and jobs:
            yield from self._run_on_cluster(function, jobs, shared, update_progress)
        elif min(len(self.devices), len(jobs)) > 1 and _is_picklable(jobs):
            yield from self._run_in_processes(function, jobs, shared, update_progress)
        else:
            for job in jobs:
                yield job, _run_job(function, job, shared, self.devices[0], self.thread_count, update_progress)

    def _run_in_processes(
        self, function: JobFunction[Any, Any, Any], jobs: Sequence[Any], shared: Any, update_progress: ProgressCallback
    ) -> Iterator[tuple[Any, Any]]:
        pending_jobs = list(enumerate(jobs))[::-1]
        assignments: dict[Future[Any], _Assignment] = {}
        with ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            progress_path = Path(directory, "progress")
            _create_progress_file(progress_path, len(jobs))
            reported_progress = 0.0

            def submit_next_job(executor: Any, device: torch.device) -> None:
                job_index, job = pending_jobs.pop()
                writer = _ProgressWriter(progress_path, job_index, os.getpid())
                future = executor.submit(_run_job_in_worker, function, job, device, self.thread_count, writer)
                assignments[future] = _Assignment(job, executor, device)

            for device in self.devices[: len(jobs)]:
                # Unlike multiprocessing, loky can send a user's closure and doesn't run their script again.
                executor = loky.ProcessPoolExecutor(
                    1,
                    timeout=_IDLE_PROCESS_TIMEOUT_SECONDS,
                    initializer=_store_shared_data,
                    initargs=(shared,),
                    env={"OMP_NUM_THREADS": str(self.thread_count)},
                )
                stack.callback(executor.shutdown, kill_workers=True)
                submit_next_job(executor, device)
            while assignments:
                finished_futures = wait(assignments, _PROGRESS_INTERVAL_SECONDS, FIRST_COMPLETED).done
                total_progress = float(np.fromfile(progress_path).sum())
                update_progress(total_progress - reported_progress, f"{len(assignments)} processes")
                reported_progress = total_progress
                for future in finished_futures:
                    assignment = assignments.pop(future)
                    if isinstance(future.exception(), BrokenExecutor):
                        raise AthenaError("A worker process died, perhaps for lack of memory. Use fewer workers.")
                    if pending_jobs:
                        submit_next_job(assignment.executor, assignment.device)
                    yield assignment.job, future.result()

    def _run_on_cluster(
        self, function: JobFunction[Any, Any, Any], jobs: Sequence[Any], shared: Any, update_progress: ProgressCallback
    ) -> Iterator[tuple[Any, Any]]:
        with connect_to_ray(str(self.ray)) as ray:
            uses_gpu = self.devices[0].type == "cuda"
            device = torch.device("cuda" if uses_gpu else "cpu")
            # A task that reserves more cores than any suitable node has would wait forever.
            node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            core_counts = [
                resources.get("CPU", 1) for resources in node_resources if resources.get("GPU") or not uses_gpu
            ]
            thread_count = min(self.thread_count, max(1, int(max(core_counts, default=1))))
            # By default Ray restarts a GPU worker after every task (max_calls=1), which imports torch again.
            options = {"num_cpus": thread_count, "num_gpus": int(uses_gpu), "max_calls": 0}
            task = ray.remote(max_retries=_MAX_RAY_RETRIES, **options)(_run_job)
            shared_reference = ray.put(shared)
            job_by_reference = {
                task.remote(function, job, shared_reference, device, thread_count, ignore_progress): job for job in jobs
            }
            try:
                while job_by_reference:
                    (reference,), _ = ray.wait(list(job_by_reference))
                    result = ray.get(reference)
                    update_progress(1, f"{len(job_by_reference) - 1} jobs left on Ray")
                    yield job_by_reference.pop(reference), result
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                raise cause if isinstance(cause, AthenaError) else AthenaError(f"A Ray job failed: {error}") from error
            finally:
                for reference in job_by_reference:
                    ray.cancel(reference)


@contextmanager
def connect_to_ray(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to the cluster at `address`. An existing connection is used and left open.

    Raises:
        AthenaError: If Ray is not installed, or no cluster is running at `address`.
    """
    ray = import_optional_dependency("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address=address, logging_level="error", log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise AthenaError(f"Can't join a Ray cluster at {address}. Start one with `ray start`. {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _run_job(
    function: JobFunction[Any, Any, Any],
    job: Any,
    shared: Any,
    device: torch.device,
    thread_count: int,
    update_progress: ProgressCallback,
) -> Any:
    # The order of a sum, and so its last digit, depends on the number of threads.
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        return function(job, shared, device, update_progress)
    finally:
        torch.set_num_threads(previous_thread_count)


def _store_shared_data(shared: object) -> None:
    _worker_state["shared"] = shared


def _run_job_in_worker(
    function: JobFunction[Any, Any, Any], job: Any, device: torch.device, thread_count: int, writer: ProgressCallback
) -> Any:
    return _run_job(function, job, _worker_state["shared"], device, thread_count, writer)


def _is_picklable(jobs: object) -> bool:
    try:
        cloudpickle.dumps(jobs)
    except (pickle.PicklingError, TypeError, RuntimeError):
        return False
    return True


def _create_progress_file(path: Path, job_count: int) -> None:
    """Write one float64 zero for each job. Mapping a sparse file instead would raise SIGBUS on a full disk."""
    try:
        path.write_bytes(np.zeros(job_count).tobytes())
    except OSError as error:
        raise AthenaError(f"Can't write {path}: {error.strerror}. Free some space, or set TMPDIR.") from error


@dataclass
class _ProgressWriter:
    """Adds a job's progress to a file that the driver reads, and ends the worker process if the driver has died."""

    path: Path
    job_index: int
    driver_pid: int
    progress_by_job: Any = None

    def __call__(self, amount: float, description: str) -> None:
        if os.name == "posix" and os.getppid() != self.driver_pid:
            os._exit(1)
        if self.progress_by_job is None:
            self.progress_by_job = np.memmap(self.path, np.float64, "r+")
        self.progress_by_job[self.job_index] += amount
