"""The device, the precision that is fastest on it, and how much memory it has."""

import logging
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    kernels: bool = False
    """Whether attention runs on our Triton kernels, and decoding in graphs."""
    compiler: Any = None
    """torch.compile's backend, if layers are compiled."""

    @classmethod
    def detect(cls, precision: str = "auto", gpu_kernels: bool = True) -> Self:
        return cls.of(torch.device("cuda" if torch.cuda.is_available() else "cpu"), precision, gpu_kernels)

    @classmethod
    def of(cls, device: torch.device, precision: str = "auto", gpu_kernels: bool = True) -> Self:
        # cuDNN's attention builds a plan for every new sequence length, and no two of our packs are alike.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if precision == "auto":
            precision = "bfloat16" if _has_native_bfloat16(device) else "float32"
        kernels = device.type == "cuda" and gpu_kernels
        if kernels and (lack := _lacking_for_kernels(device)):
            log.warning("the fast GPU kernels need %s, so this run will be several times slower", lack)
            kernels = False
        return cls(device, DTYPES[precision], kernels, "inductor" if kernels else None)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _compiled(function, self.compiler) if self.compiler else function

    def upload(self, array: np.ndarray) -> Tensor:
        """A plain copy to a GPU would wait for all the work that it has been given."""
        tensor = torch.from_numpy(array)
        return tensor if self.is_cpu else tensor.pin_memory().to(self.device, non_blocking=True)

    def synchronize(self) -> None:
        if not self.is_cpu:
            torch.cuda.current_stream(self.device).synchronize()

    def gpu_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1]

    def free_bytes(self) -> int:
        if not self.is_cpu:
            return torch.cuda.mem_get_info(self.device)[0]
        # In a container the machine's free memory says nothing of what may be used.
        limits = [text for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]
        held = psutil.Process().memory_info().rss
        return max(1, min([psutil.virtual_memory().available, *(int(limit) - held for limit in limits)]))

    def __str__(self) -> str:
        name = f"CPU, {torch.get_num_threads()} threads" if self.is_cpu else torch.cuda.get_device_name(self.device)
        return f"{name}, {self.precision}" + (", Triton kernels" if self.kernels else "")


@cache
def _compiled(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    # transformers wraps layers and their parts in the same few functions, which come near the usual limit of 8.
    # A float that is not fixed becomes a tensor on the host, and may need C++ to be compiled for it.
    roomy: Any = torch._dynamo.config.patch(recompile_limit=32, specialize_float=True)
    # Two sizes that happen to be equal in the first call must not be taken for one.
    unmatched: Any = shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    compiled: Callable[..., Any] = roomy(unmatched(torch.compile(function, backend=backend, dynamic=True)))
    return compiled


def _lacking_for_kernels(device: torch.device) -> str | None:
    """Triton builds a small C module for Python when it first launches a kernel."""
    needs = {
        "an NVIDIA GPU of the Ampere generation or later": not torch.version.hip
        and torch.cuda.get_device_capability(device) >= (8, 0),
        "the triton package": find_spec("triton"),
        "a C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        "Python's header files": Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists(),
    }
    return next((need for need, met in needs.items() if not met), None)


def _has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 can be a hundred times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # oneDNN also says yes to plain AVX-512, on which it only emulates the format.
    return platform.machine() != "x86_64" or bool(torch.cpu._is_avx512_bf16_supported())
