"""Multiply float32 matrices with torch's fastest backend here, and print the time and the operation count."""

import os
import time
import timeit

import torch

torch.set_num_threads(len(os.sched_getaffinity(0)))
candidates = [(backend, torch.randn(size, size)) for size in (256, 1024) for backend in ("mkl", "onednn")]


def multiply(backend, matrix):
    if backend == "mkl":
        torch.mm(matrix, matrix)
    else:
        torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], "")
    return 2 * len(matrix) ** 3


def measure_rate(candidate):
    return multiply(*candidate) / min(timeit.repeat(lambda: multiply(*candidate), number=1, repeat=10))


best = max(candidates, key=measure_rate)
operation_count = 0
while True:
    operation_count += sum(multiply(*best) for _ in range(2**31 // len(best[1]) ** 3))
    print(time.time(), operation_count, flush=True)
