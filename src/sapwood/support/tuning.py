"""Tuning of the process for speed and memory, and the private operators of torch that the model's fast paths call.

A piece is worth keeping if removing it costs 3% of the time or of the peak memory, which `benchmarks/tuning.py`
measures. `import sapwood` loads this module, so it imports torch only inside functions.
"""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, dtype


@contextmanager
def tuned_process() -> Iterator[None]:
    """Holds while a policy is open, so that a user's own loop runs as `sapwood run` does."""
    keep_freed_memory()  # Before the model's thread starts: an arena of its own would map large blocks anew each time.
    with collecting_rarely():
        yield
    return_freed_memory()  # A script or a notebook goes on, and the heap would keep gigabytes.


# The garbage collector


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """By default Python collects garbage over and over while torch is imported and rows and rollouts are made."""
    before = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


# OpenMP


def shorten_spinning() -> None:
    """By default torch's idle threads spin for milliseconds, which slows sampling while judges fill the cores.

    It has an effect only before torch is imported.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "4000")


def dismiss_helper_threads() -> None:
    """End this thread's OpenMP team. While a process has two, the helpers of both sleep between operations."""
    import multiprocessing

    import torch

    if multiprocessing.parent_process():
        return  # A forked child inherits the team without its threads, and would wait for them forever.
    soft = 1
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        pause(soft)


# The allocator


FAST_BINS, TRIM_THRESHOLD, MMAP_THRESHOLD, ARENA_MAX = 1, -1, -3, -8


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, which then faults them in again page by page."""
    # The slivers in fast bins would keep freed blocks from joining up again.
    _set_allocator({FAST_BINS: 0, TRIM_THRESHOLD: 2**31 - 1, MMAP_THRESHOLD: 2**28, ARENA_MAX: 1})


@contextmanager
def keeping_no_freed_memory() -> Iterator[None]:
    """For loading and exporting, whose copies of whole weights would leave gaps that nothing else fills."""
    return_freed_memory()
    _set_allocator({MMAP_THRESHOLD: 2**20, ARENA_MAX: 1})
    try:
        yield
    finally:
        keep_freed_memory()
        return_freed_memory()


def _set_allocator(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Hand back to the system what `keep_freed_memory` has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class CreepGuard:
    """oneDNN's small, lasting objects settle between freed tensors, so the heap creeps up as shapes vary.

    Handing the gaps back has a price, as the next update faults its pages in again. So it waits until they have grown.
    """

    def __init__(self) -> None:
        self._limit, self._has_no_gaps = 0.0, True

    def check(self) -> None:
        """Call it after each update, when little is held."""
        import psutil

        resident = psutil.Process().memory_info().rss
        if self._has_no_gaps:  # A small step does not lower the limit, since large ones will come again.
            self._limit, self._has_no_gaps = max(self._limit, 1.05 * resident), False
        elif resident > self._limit:
            return_freed_memory()
            self._has_no_gaps = True


# Private operators


def onednn_takes(precision: "dtype") -> bool:
    """Whether the three oneDNN operators below can run on this CPU in this type."""
    import torch

    if not torch.backends.mkldnn.is_available():
        return False
    return precision != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_pack(weight: "Tensor") -> "Tensor":
    """A copy of a linear layer's weight, laid out for batches of about 32 rows."""
    import torch

    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


def onednn_linear(
    inputs: "Tensor", weight: "Tensor", bias: "Tensor | None" = None, activation: str = "none"
) -> "Tensor":
    """A linear layer, whose weight may be packed, and then `activation`."""
    import torch

    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, activation, [], "")


def onednn_linear_with(
    inputs: "Tensor", other: "Tensor", weight: "Tensor", bias: "Tensor | None", operation: str
) -> "Tensor":
    """A linear layer whose output is joined with `other` by `add` or `mul`."""
    import torch

    return torch.ops.mkldnn._linear_pointwise.binary(inputs, other, weight, bias, operation)


def rms_norm_with_scales(inputs: "Tensor", weight: "Tensor", epsilon: float) -> tuple["Tensor", "Tensor"]:
    """The normalised inputs, and the factor that each row was scaled by."""
    import torch

    return torch._fused_rms_norm(inputs, inputs.shape[-1:], weight, epsilon)


def layer_norm_backward(
    grad: "Tensor", inputs: "Tensor", weight: "Tensor", scales: "Tensor", for_weight: bool
) -> tuple["Tensor", "Tensor | None"]:
    """The gradients of the inputs and of the weight, where each row's mean was 0."""
    import torch

    means, wanted = torch.zeros_like(scales), [True, for_weight, False]
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(grad, inputs, weight.shape, means, scales, weight.float(), None, wanted)[:2]


def silu_backward(grad: "Tensor", inputs: "Tensor") -> "Tensor":
    import torch

    return torch.ops.aten.silu_backward(grad, inputs)
