"""A long-lived process that runs jobs, and that may crash, hang or run out of memory without harm."""

from __future__ import annotations

import gc
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.cases import Result

# Workers are forked from a server that has imported PyTorch but not started CUDA, so a restart is cheap.
_FORKS = "forkserver" in multiprocessing.get_all_start_methods()
_CONTEXT: Any = multiprocessing.get_context("forkserver" if _FORKS else "spawn")


def _serve(connection: Connection) -> None:
    from benchmarks import jobs, meters

    gc.freeze()  # Or every collection would walk all of PyTorch.
    while True:
        try:
            job, arguments = connection.recv()
        except EOFError:
            return
        try:
            result = getattr(jobs, job)(*arguments)
            meters.release()
        except NotImplementedError as error:  # How a --peer declines a row.
            result = {"failure": f"not offered: {error}"}
        except Exception as error:
            # After a CUDA error the process is of no more use, so the parent ends it.
            result = {"failure": f"failed: {type(error).__name__}: {str(error).strip()[:2000]}", "broken": True}
        connection.send(result)


class Worker:
    def __init__(self) -> None:
        self._process: Any = None

    def _start(self) -> None:
        if _FORKS:
            _CONTEXT.set_forkserver_preload(["torch", "sympy"])
        self._connection, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, job: str, *arguments: Any, timeout: float) -> Result:
        """Return the result of a function of ``jobs``, or a ``failure`` that says what happened instead."""
        if self._process is None:
            self._start()
        result: Result
        try:
            self._connection.send((job, arguments))
            if self._connection.poll(timeout):
                result = self._connection.recv()
            else:
                result = {"failure": f"timed out: after {timeout:g} s", "broken": True}
        except (EOFError, OSError):
            self._process.join(5)
            result = {"failure": f"crashed: exit code {self._process.exitcode}", "broken": True}
        if result.pop("broken", False):
            self.close()
        return result

    def close(self) -> None:
        if self._process is not None:
            self._connection.close()
            self._process.join(1)  # An idle worker now leaves by itself.
            self._process.kill()
            self._process.join()
            self._process = None
