"""The shared memory through which each run, in its slot of a group, exchanges tensors with the device."""

import ctypes
import enum
import mmap
import multiprocessing
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten


class Request(enum.IntEnum):
    """What a run needs from its group's next round, which updates every slot and then acts in every slot."""

    NOTHING = 0
    UPLOAD = 1  # overwrite the slot's state after the update, so that the round only acts
    UPDATE = 2
    DOWNLOAD = 3  # return the slot's state after the update
    END = 4


class RunTensors(NamedTuple):
    """The tensors of one run, or of a group with a leading axis [slot]."""

    state: list[Tensor]
    update_inputs: list[Tensor]  # the minibatch's fields, the noise, and α
    act_inputs: list[Tensor]  # the observations and the noise
    metrics: Tensor  # with α last
    action: Tensor
    request: Tensor

    def get_slot(self, index: int) -> "RunTensors":
        return tree_map(lambda tensor: tensor[index], self)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class SharedGroups:
    """One block of shared memory for all groups. It can be passed to a process when that process is started."""

    def __init__(self, examples: Sequence[RunTensors], slot_counts: Sequence[int]) -> None:
        self.layouts, self.size = [], 0
        for example, slot_count in zip(examples, slot_counts, strict=True):
            fields = []
            for tensor in tree_flatten(example)[0]:
                fields.append((self.size, tensor.dtype, torch.Size([slot_count, *tensor.shape])))
                self.size += round_up(slot_count * tensor.nbytes, 64)
            self.layouts.append((fields, tree_map(lambda _: 0, example)))
        self.size = round_up(self.size, mmap.PAGESIZE)
        self.memory = multiprocessing.RawArray(ctypes.c_uint8, self.size + mmap.PAGESIZE)
        self.start = -ctypes.addressof(self.memory) % mmap.PAGESIZE  # pinning applies to whole pages

    def get_bytes(self) -> Tensor:
        return torch.frombuffer(self.memory, dtype=torch.uint8, count=self.size, offset=self.start)

    def get_group(self, index: int) -> RunTensors:
        memory, (fields, structure) = self.get_bytes(), self.layouts[index]
        tensors = [
            memory[offset : offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for offset, dtype, shape in fields
        ]
        return tree_unflatten(tensors, tree_flatten(structure)[1])
