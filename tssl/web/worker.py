"""Slow jobs run in a process of their own, at a low priority, so that searches stay quick meanwhile."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from tssl._core.errors import TsslError, one_line
from tssl._core.launch import collect_rarely
from tssl._core.progress import Progress


@dataclass
class Job:
    state: Literal["waiting", "running", "done", "failed"] = "waiting"
    phase: str = "Waiting for another job"  # or, if it has failed, the cause
    share: float | None = None  # of the phase
    notes: list[str] = field(default_factory=list)
    result: Any = None

    @property
    def is_active(self) -> bool:
        return self.state in ("waiting", "running")


class Worker:
    """A worker does one job at a time. Its process stays, so only the first job waits for slow imports."""

    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}  # the latest of each name
        self._queue, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._child: Any = None

    def start(self, name: str, function: Callable[..., Any], *arguments: Any) -> Job:
        """Run `function(*arguments, progress)`, unless a job of this name is under way."""
        with self._lock:
            if name not in self.jobs or not self.jobs[name].is_active:
                self.jobs[name] = job = Job()
                self._queue.submit(self._run, job, function, arguments)
            return self.jobs[name]

    def _run(self, job: Job, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        with self._lock:
            if not job.is_active:
                return
            if self._child is None or self._child.poll() is not None:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-c", "from tssl.web.worker import serve; serve()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                )
            job.state, job.phase, child = "running", "Starting", self._child
        try:
            pickle.dump((function, arguments), child.stdin)
            child.stdin.flush()
            while job.is_active:
                vars(job).update(pickle.load(child.stdout))
        except EOFError, OSError, pickle.UnpicklingError:
            if job.is_active:
                job.state, job.phase = "failed", "the job's process has ended, perhaps for lack of memory"
        if job.state == "failed" and child.poll() is not None:
            with suppress(OSError), child:  # this closes its pipes
                pass

    def stop(self, name: str) -> None:
        with self._lock:
            if (job := self.jobs.pop(name, None)) and job.is_active:
                if job.state == "running":
                    self._child.kill()
                    self._child.wait()
                job.state, job.phase = "failed", "it was stopped"

    def close(self) -> None:
        for name in sorted(self.jobs, key=lambda name: self.jobs[name].state == "running"):
            self.stop(name)
        self._queue.shutdown()
        if self._child is not None:
            with suppress(OSError), self._child:
                self._child.kill()


class _Reporter(Progress):
    def __init__(self, send: Callable[..., None]) -> None:
        self._send, self._notes, self._next = send, list[str](), 0.0

    def note(self, text: str) -> None:
        self._notes.append(text)
        self._send(notes=self._notes[-20:])

    def start(self, label: str, unit: str, total: int, done: int = 0) -> None:
        self._send(phase=label, share=None)

    def update(self, done: int, total: int) -> None:
        if time.monotonic() > self._next:
            self._next = time.monotonic() + 0.1
            self._send(share=done / max(1, total))


def serve() -> None:
    collect_rarely()
    if sys.platform != "win32":
        os.nice(5)  # at the very lowest priority, a job would starve beside an extraction
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then stops this
    replies, requests = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[Any]()
    os.dup2(2, 1)  # what a library prints must not land among the replies

    def send(**fields: Any) -> None:
        pickle.dump(fields, replies)
        replies.flush()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # the server is gone, so even a running job ends

    threading.Thread(target=listen, daemon=True).start()
    while True:
        function, arguments = requests.get()
        try:
            send(result=function(*arguments, _Reporter(send)), state="done")
        except Exception as error:  # the page shows it, and the next job still runs
            send(phase=str(error) if isinstance(error, TsslError) else one_line(error), state="failed")
