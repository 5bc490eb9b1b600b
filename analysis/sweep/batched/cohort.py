"""Train a cohort, the runs that are in memory together, by alternating each group between workers and device."""

import contextlib
import itertools
import math
import multiprocessing
import selectors
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from ..spec import RunSpec
from .device import Agents, create_device_agents, pin_memory
from .run import Assignment
from .slots import Request, RunTensors, SharedGroups
from .tracing import AgentTrace
from .worker import serve_rounds

GROUPS_PER_BATCH = 2  # one simulates while the other updates
EXIT_TIMEOUT = 600  # seconds for a worker to close its environments


@dataclass(frozen=True)
class Batch:
    """Runs that share a graph."""

    trace: AgentTrace
    compile: bool
    specs: list[RunSpec]


@dataclass(eq=False)
class Worker:
    process: BaseProcess
    connection: Connection
    assignments: list[Assignment]


@dataclass(eq=False)
class Group:
    """The runs of a batch that are updated together. Either the workers or the device own its shared memory."""

    index: int
    requests: np.ndarray
    slots: dict[Worker, list[int]]
    awaited_workers: set[Worker] = field(default_factory=set)
    update_count: int = 0  # summed over its runs


class Cohort(contextlib.ExitStack):
    """Call `start`, then `poll` while `is_active`. Closing it ends the workers."""

    def __init__(self, device: str, stop_event: threading.Event) -> None:
        super().__init__()
        self.device, self.stop_event, self.is_stopping = device, stop_event, False
        self.workers: list[Worker] = []
        self.groups_on_device: deque[Group] = deque()

    def start(
        self,
        batches: Sequence[Batch],
        worker_count: int,
        config: Mapping[str, Any],
        drop_buffers: bool = False,
        create_agents: Callable[[AgentTrace, list[RunTensors], str, bool], list[Agents]] = create_device_agents,
    ) -> None:
        assignments: list[Assignment] = []
        group_batches, slot_counts = list[Batch](), list[int]()
        for batch in batches:
            slot_count = math.ceil(len(batch.specs) / GROUPS_PER_BATCH)  # equal shapes, so one compilation serves both
            for specs in itertools.batched(batch.specs, slot_count):
                assignments += [
                    Assignment(spec, len(slot_counts), index, batch.trace.fingerprint, batch.trace.batch_type, config)
                    for index, spec in enumerate(specs)
                ]
                group_batches.append(batch)
                slot_counts.append(slot_count)
        self.shared = SharedGroups([batch.trace.example for batch in group_batches], slot_counts)
        self.selector = self.enter_context(selectors.DefaultSelector())
        self.callback(self.join_workers)
        for index in range(min(worker_count, len(assignments))):
            self.start_worker(assignments[index::worker_count], drop_buffers)

        tensors = [self.shared.get_group(index) for index in range(len(slot_counts))]
        self.groups = [Group(index, group.request.numpy(), {}) for index, group in enumerate(tensors)]
        for worker in self.workers:
            for assignment in worker.assignments:
                self.groups[assignment.group_index].slots.setdefault(worker, []).append(assignment.slot_index)
        for group in self.groups:
            self.dispatch_group(group)  # the runs open and take their random steps during the compilation
        self.enter_context(pin_memory(self.shared.get_bytes(), self.device))
        self.agents: list[Agents] = []
        for batch in batches:
            groups = [group for owner, group in zip(group_batches, tensors, strict=True) if owner is batch]
            self.agents += create_agents(
                batch.trace, groups, self.device, batch.compile and not self.stop_event.is_set()
            )

    def start_worker(self, assignments: list[Assignment], drop_buffers: bool) -> None:
        context = multiprocessing.get_context("forkserver")  # the server has imported torch, but never CUDA's context
        context.set_forkserver_preload([serve_rounds.__module__, "gymnasium", "torch.utils.tensorboard", "tyro"])
        connection, worker_connection = context.Pipe()
        with worker_connection:
            process = context.Process(
                target=serve_rounds, args=(worker_connection, assignments, self.shared, drop_buffers)
            )
            process.start()
        self.workers.append(Worker(process, connection, assignments))
        self.selector.register(connection, selectors.EVENT_READ, self.workers[-1])

    def signal_workers(self) -> None:
        for worker in self.workers:
            if worker.process.is_alive():
                worker.process.terminate()

    def join_workers(self) -> None:
        for worker in self.workers:
            worker.connection.close()
        self.signal_workers()  # during its random steps, a worker does not read its connection
        for worker in self.workers:
            worker.process.join(EXIT_TIMEOUT)
            if worker.process.is_alive():
                worker.process.kill()

    @property
    def is_active(self) -> bool:
        return bool(self.selector.get_map())

    def dispatch_group(self, group: Group) -> None:
        """Hand the group to the workers that have a live run in it."""
        requests, message = group.requests.tolist(), group.index.to_bytes(2)
        group.update_count += requests.count(Request.UPDATE) + requests.count(Request.DOWNLOAD)
        for worker, slot_indices in group.slots.items():
            if any(requests[index] != Request.END for index in slot_indices):
                group.awaited_workers.add(worker)
                with contextlib.suppress(ConnectionError):  # `poll` reads the end of this connection next
                    worker.connection.send_bytes(message)

    def receive_reply(self, worker: Worker) -> list[Group]:
        """The groups that no longer wait for `worker`: one, or all if it has exited."""
        with contextlib.suppress(EOFError, ConnectionError):
            return [self.groups[int.from_bytes(worker.connection.recv_bytes())]]
        self.selector.unregister(worker.connection)
        for assignment in worker.assignments:
            requests = self.groups[assignment.group_index].requests
            if requests[assignment.slot_index] != Request.END:
                requests[assignment.slot_index] = Request.END
                worker.process.join(EXIT_TIMEOUT)
                with assignment.spec.log_path.open("a") as log:
                    print(f"error: its worker process exited with status {worker.process.exitcode}", file=log)
        return [group for group in self.groups if worker in group.awaited_workers]

    def poll(self) -> None:
        if self.stop_event.is_set() and not self.is_stopping:
            self.is_stopping = True
            self.signal_workers()
        for key, _ in self.selector.select(0 if self.groups_on_device else 0.1):
            for group in self.receive_reply(key.data):
                group.awaited_workers.remove(key.data)
                if not group.awaited_workers:
                    self.agents[group.index].start_round()
                    self.groups_on_device.append(group)
        while self.groups_on_device and self.agents[self.groups_on_device[0].index].is_round_complete():
            self.dispatch_group(self.groups_on_device.popleft())
