"""Running a worker process for each architecture, and showing their progress."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from tqdm import tqdm

from ...errors import Error
from ..format.tuning_record import Tuned
from .target import Built
from .worker import Job

# Set in a worker, where a module that builds when it is imported would start workers without end.
IN_WORKER = "CUBIN_LAUNCHER_IN_WORKER"

_START = f"""
import sys
sys.path[:] = sys.argv[2:]
from {Job.__module__} import main
main(int(sys.argv[1]))
"""


class WorkerTraceback(Exception):
    """The cause of an error from a worker: where in that process it was raised."""


def cpu_count() -> int:
    return len(os.sched_getaffinity(0))


def run_workers(
    name: str, jobs: Sequence[Job], on_tuned: Callable[[list[Tuned]], None]
) -> list[Built]:
    waiting, built = list(enumerate(jobs)), {}
    running: dict[Connection, tuple[int, subprocess.Popen[bytes]]] = {}
    interval = 0.1 if sys.stderr.isatty() else 10
    try:
        with tqdm(desc=name, total=0, unit=" CUBINs", mininterval=interval, miniters=1) as bar:
            while waiting or running:
                while waiting and len(running) < cpu_count():
                    index, job = waiting.pop(0)
                    connection, process = _start()
                    running[connection] = (index, process)
                    connection.send(job)
                for ready in wait(running):
                    assert isinstance(ready, Connection)
                    index, process = running[ready]
                    kind, value = _receive(ready, process, jobs[index])
                    if kind == "wanted":
                        bar.total += value
                    elif kind == "compiled":
                        bar.update(value)
                    elif kind == "tuned":
                        on_tuned(value)
                    else:
                        built[index] = value
                        _stop(ready, running.pop(ready)[1])
    finally:
        for connection, (_, process) in running.items():
            _stop(connection, process)
    return [built[index] for index in range(len(jobs))]


def _start() -> tuple[Connection, subprocess.Popen[bytes]]:
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-u", "-c", _START, str(theirs.fileno()), *sys.path],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env={**os.environ, IN_WORKER: "1"},
        )


def _receive(connection: Connection, process: subprocess.Popen[bytes], job: Job) -> tuple[str, Any]:
    try:
        kind, value = connection.recv()
    except (EOFError, ConnectionError):
        raise Error(
            f"the process that builds sm_{job.options.capability} ended with status "
            f"{process.wait()}; see what it printed, and check that memory did not run out"
        ) from None
    if kind == "failed":
        raise value[0] from WorkerTraceback(f"\n{value[1]}")
    return kind, value


def _stop(connection: Connection, process: subprocess.Popen[bytes]) -> None:
    connection.close()
    process.kill()
    process.wait()
