"""A worker process. It holds its runs' environments, replay buffers and directories, and never initialises CUDA."""

import contextlib
import multiprocessing
import shlex
import sys
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import TextIO

import threadpoolctl

from ... import InputError
from ..spec import drop_buffer
from .global_rngs import GlobalRngs
from .interface import SacScript, load_program
from .run import Assignment, train_run
from .slots import Request, SharedGroups


def write_error(script: SacScript, error: BaseException, log: TextIO) -> None:
    if isinstance(error, InputError | script.ConfigurationError | script.TrainingError):
        print(f"error: {error}", file=log)
    else:
        traceback.print_exception(error, file=log)


class HostedRun:
    """Gives a run what a process of its own would: global generators, standard streams, and a failure of its own."""

    def __init__(
        self, script: SacScript, assignment: Assignment, shared: SharedGroups, stop_event: threading.Event, log: TextIO
    ) -> None:
        slot = shared.get_group(assignment.group_index).get_slot(assignment.slot_index)
        self.script, self.spec, self.log, self.rngs = script, assignment.spec, log, GlobalRngs()
        self.requests, self.shared_request = train_run(script, assignment, slot, stop_event), slot.request.numpy()
        self.has_ended = False
        print(f"Batched: {shlex.join(self.spec.command)}", file=log)

    def advance(self) -> bool:
        """Run to the next `yield`. Return whether the run now waits for the device or has ended."""
        sys.stdout = sys.stderr = self.log
        try:
            with self.rngs:
                request = next(self.requests, Request.END)
        except (Exception, SystemExit) as error:
            write_error(self.script, error, self.log)
            request = Request.END
        if request is not None:
            self.shared_request[...], self.has_ended = int(request), request is Request.END
        return request is not None


def advance_runs(runs: list[HostedRun]) -> list[HostedRun]:
    """Return the runs that go on. All log, then all simulate, then all sample, which keeps the code in the caches."""
    pending = runs
    while pending:
        pending = [run for run in pending if not run.advance()]
    return [run for run in runs if not run.has_ended]


def stop_after_parent(stop_event: threading.Event) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    stop_event.set()


def serve_rounds(
    connection: Connection, assignments: Sequence[Assignment], shared: SharedGroups, drop_buffers: bool
) -> None:
    """Receive a group's index, advance this worker's runs in that group, and send the index back."""
    script, stop_event = load_program(assignments[0].spec.program), threading.Event()
    threadpoolctl.threadpool_limits(1)
    threading.Thread(target=stop_after_parent, args=[stop_event], daemon=True).start()
    with contextlib.ExitStack() as stack:
        stack.enter_context(script.handle_stop_signals(lambda _: stop_event.set()))
        groups: dict[int, list[HostedRun]] = {}
        for assignment in assignments:
            log = stack.enter_context(assignment.spec.log_path.open("a", 1, "utf-8", "replace"))
            run = HostedRun(script, assignment, shared, stop_event, log)
            stack.enter_context(contextlib.closing(run.requests))
            groups.setdefault(assignment.group_index, []).append(run)
        stack.enter_context(contextlib.redirect_stdout(sys.stdout))
        stack.enter_context(contextlib.redirect_stderr(sys.stderr))

        with contextlib.suppress(EOFError, ConnectionError):  # the coordinator has ended
            while any(groups.values()):
                message = connection.recv_bytes()
                group_index = int.from_bytes(message)
                groups[group_index] = advance_runs(groups[group_index])
                connection.send_bytes(message)
    for assignment in assignments if drop_buffers else ():
        drop_buffer(assignment.spec)
    connection.close()
