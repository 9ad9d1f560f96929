"""CUDA graphs. Python takes longer to start a decoding step's kernels than a GPU takes to run them."""

import logging
from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

log = logging.getLogger("sapwood")

GRAPH_DEVICES = ("cuda",)
RECORDING = Lock()
"""Other threads hold this while they use the GPU, since some of their calls would spoil a recording."""

Work = Callable[[], Tensor]


def record(work: Work, device: torch.device) -> tuple[Tensor, Work | None]:
    """Does `work` once. Returns its result and a replay of it, or None if the recording failed.

    A replay reads the very tensors that `work` read, and its result is overwritten by the next.
    """
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    with RECORDING, torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            first = work()  # cuBLAS sets itself up for each stream, which cannot be recorded.
            try:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    result = work()  # Nothing runs while it is being recorded.
            except RuntimeError as error:  # A kernel waited for the device, or a user's thread did.
                log.warning("A decoding step could not be recorded as a CUDA graph, so sampling is slower: %s", error)
                result = None
        torch.cuda.current_stream().wait_stream(stream)
    if result is None:
        return first, None

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return result

    return first, replay


class HostWatch(TorchDispatchMode):
    """Notes whether the code inside it passes numbers between the device and Python, which a replay would not do."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.needs_host = False

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operation(*arguments, **keywords or {})
        tensors = [part for part in tree_leaves((arguments, result)) if isinstance(part, Tensor)]
        if any(tensor.device.type == self._device.type for tensor in tensors):
            is_copy = len({tensor.device for tensor in tensors if tensor.ndim}) > 1
            self.needs_host |= is_copy or _needs_host(operation, arguments)
        return result


def _needs_host(operation: Any, arguments: Any) -> bool:
    match operation.overloadpacket.__name__:
        case "lift_fresh" | "is_nonzero":  # `torch.tensor(...)` and `bool(...)`.
            return True
        case "index":
            return any(index is not None and index.dtype == torch.bool for index in arguments[1])
        case "where":
            return len(arguments) == 1
        case "_grouped_mm" if arguments[0].is_cuda:  # Without a fused kernel it loops over the experts on the host.
            is_fused = torch.cuda.get_device_capability(arguments[0].device)[0] in (9, 10)
            return not is_fused or arguments[0].dtype != torch.bfloat16
    return torch.Tag.data_dependent_output in operation.tags or torch.Tag.dynamic_output_shape in operation.tags


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
