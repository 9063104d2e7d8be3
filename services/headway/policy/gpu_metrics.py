"""What a process that computes on a GPU tells Prometheus of it. Each figure is read when it is scraped."""

import math
from functools import cache, partial

import torch
from prometheus_client import Gauge


@cache
def watch_gpu(device: torch.device) -> None:
    memory = Gauge("headway_gpu_memory_bytes", "This process's tensors and pool, and the whole device's", ["kind"])
    memory.labels("tensors").set_function(partial(torch.cuda.memory_allocated, device))
    memory.labels("pool").set_function(partial(torch.cuda.memory_reserved, device))
    memory.labels("free").set_function(lambda: torch.cuda.mem_get_info(device)[0])
    memory.labels("total").set_function(lambda: torch.cuda.mem_get_info(device)[1])
    busy = Gauge("headway_gpu_busy_share", "The share of the last moment in which the device ran any process's kernel")
    busy.set_function(partial(_busy_share, device))


def _busy_share(device: torch.device) -> float:
    import pynvml

    try:
        return torch.cuda.utilization(device) / 100
    except (pynvml.NVMLError, RuntimeError):  # A slice of a GPU has no such figure, and a sandbox may hide it.
        return math.nan
