"""Read the TensorBoard event files of a directory."""

from pathlib import Path
from typing import NamedTuple

from .. import InputError


class Scalar(NamedTuple):
    tag: str
    step: int
    value: float


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name and not path.name.startswith(".")


def read_events(directory: Path) -> tuple[list[Scalar], dict[str, str]]:
    """The scalars that no restart has purged, in the order written, and the last text of each text tag."""
    # The loader streams every event. TensorBoard's EventAccumulator would keep a sample of 10,000.
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.compat.proto.event_pb2 import SessionLog
    from tensorboard.util.tensor_util import make_ndarray

    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    scalars: list[Scalar] = []
    texts = {}
    for path in sorted(filter(is_event_file, directory.iterdir())):
        for event in LegacyEventFileLoader(str(path)).Load():
            if event.session_log.status == SessionLog.START:  # written by SummaryWriter(purge_step=event.step)
                scalars = [scalar for scalar in scalars if scalar.step < event.step]
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    scalars.append(Scalar(value.tag, event.step, value.simple_value))
                elif value.tensor.string_val:
                    texts[value.tag] = value.tensor.string_val[0].decode(errors="replace")
                elif value.HasField("tensor") and (array := make_ndarray(value.tensor)).size == 1:
                    scalars.append(Scalar(value.tag, event.step, float(array.item())))
    return scalars, texts


def read_scalars(directory: Path) -> list[Scalar]:
    """The (tag, step, value) scalars of a directory's event files, with each `purge_step` applied."""
    return read_events(directory)[0]
