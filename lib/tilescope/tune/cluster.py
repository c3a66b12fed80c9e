"""Benches on a Dask cluster. Each Dask worker keeps a ProcessBench, so a candidate cannot take it down.

A case is timed on one worker, which keeps its repeats interleaved. Only workers that are alike are used.
"""

import json
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from tilescope.run import wire
from tilescope.run.progress import Progress, quiet
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.schedule import Schedule
from tilescope.tune.bench import POLL_SECONDS, Bench, Benches, ProcessBench
from tilescope.tune.own_kernel import OwnKernel
from tilescope.tune.store import Sample
from tilescope.tune.trial import Identity

_CONNECT_SECONDS = 10.0
_PATIENCE_SECONDS = 60.0  # for a worker to join, when there is none
_ABANDONED_SECONDS = 900.0  # after which a bench is taken to belong to a tuner that was killed
_benches: dict[str, tuple[ProcessBench, float]] = {}  # on a worker: by run, with when each was last used


def serve(run: str, request: str) -> str:
    """Runs on a Dask worker. Both ways, it is all JSON text."""
    kernel, timeout, method, arguments = wire.decode(json.loads(request))
    for other, (_, used_at) in list(_benches.items()):
        if time.monotonic() - used_at > _ABANDONED_SECONDS:
            release(other)
    bench = _benches[run][0] if run in _benches else ProcessBench(kernel, timeout)
    _benches[run] = bench, time.monotonic() + timeout
    try:
        return json.dumps([wire.encode(getattr(bench, method)(*arguments, quiet)), ""])
    except InputError as error:
        return json.dumps([None, str(error)])


def release(prefix: str) -> None:
    for run in [run for run in _benches if run.startswith(prefix)]:
        _benches.pop(run)[0].close()


class _WorkerLost(Exception):
    pass


class Cluster(Benches):
    def __init__(self, address: str, kernel: OwnKernel | None, timeout: float) -> None:
        try:
            from distributed import Client
        except ModuleNotFoundError:
            raise InputError("cluster needs Dask; install it with pip install distributed") from None
        connect: Any = Client
        try:
            self._client = connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError):
            raise InputError(
                f"no Dask scheduler answers at {address[:80]!r}; give one as tcp://HOST:PORT"
            ) from None
        self._settings, self._run = (kernel, timeout), uuid.uuid4().hex
        self._identities: dict[str, Identity] = {}  # by worker
        self._identity: Identity | None = None  # of those that are used
        self._busy: set[str] = set()
        self._lock = threading.Lock()

    def identify(self, progress: Progress) -> Identity:
        """Of the largest group of workers that are alike."""
        self._wait_for_workers(progress)
        counts = Counter(self._identities.values())
        self._identity = min(counts, key=lambda one: (-counts[one], one.cpu, one.kernel_version))
        self.count = counts[self._identity]
        if left_out := counts.total() - self.count:
            others = sorted({one.cpu for one in counts if one != self._identity})
            self.note = (
                f"{left_out} of {counts.total()} workers went unused, since their CPU or their build of the "
                f"kernel differs ({'; '.join(others)})."
            )
        return self._identity

    @contextmanager
    def lend(self, progress: Progress) -> Iterator[Bench]:
        bench = _RemoteBench(self)
        try:
            yield bench
        finally:
            self._busy.discard(bench.worker)

    def close(self) -> None:
        with suppress(OSError):  # the scheduler may be gone
            self._client.run(release, self._run, on_error="ignore")
        self._client.close()

    def take_worker(self, progress: Progress) -> str:
        while True:
            with self._lock:
                if free := sorted(self._wait_for_workers(progress) - self._busy):
                    self._busy.add(free[0])
                    return free[0]
            progress("Waiting for a worker", 0.0)
            time.sleep(POLL_SECONDS)

    def call(self, worker: str, progress: Progress, method: str, *arguments: Any) -> Any:
        request = json.dumps(wire.encode([*self._settings, method, arguments]))
        future = self._client.submit(serve, self._run + worker, request, workers=[worker], pure=False)
        try:
            while True:
                with suppress(TimeoutError):
                    result, refusal = json.loads(future.result(timeout=5 * POLL_SECONDS))
                    break
                progress("", 0.0)
                if worker not in self._workers():
                    raise _WorkerLost
        except Exception as error:
            if future.status in ("error", "cancelled"):
                if worker not in self._workers():
                    raise _WorkerLost from None
                raise InputError(
                    f"Dask worker {worker} failed ({error!r:.200}); it needs this release"
                ) from None
            raise
        if refusal:
            raise InputError(refusal)
        return wire.decode(result)

    def _workers(self) -> set[str]:
        try:
            return set(self._client.nthreads())
        except Exception as error:  # Dask has several for a closed connection
            raise InputError(f"the Dask scheduler is gone ({error!s:.80}); run this again to go on") from None

    def _wait_for_workers(self, progress: Progress) -> set[str]:
        """The live ones that may be used. One that joins late is first asked what it is."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            live = self._workers()
            for worker in live - self._identities.keys():
                with suppress(_WorkerLost):
                    self._identities[worker] = self.call(worker, progress, "identify")
            known = live & self._identities.keys()
            if usable := {worker for worker in known if self._identity in (None, self._identities[worker])}:
                return usable
            progress("Waiting for a worker", 0.0)
            time.sleep(POLL_SECONDS)
        raise InputError("the cluster has no worker with the right CPU; add one, and run this again to go on")


class _RemoteBench:
    """If its worker dies, it goes on with another."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self.worker = cluster, ""

    def sample(
        self, experiment: Experiment, schedule: Schedule, parameters: Mapping[str, Any], progress: Progress
    ) -> Sample:
        while True:
            self.worker = self.worker or self._cluster.take_worker(progress)
            try:
                found: Sample = self._cluster.call(
                    self.worker, progress, "sample", experiment, schedule, parameters
                )
            except _WorkerLost:
                self.worker = ""
            else:
                return found
