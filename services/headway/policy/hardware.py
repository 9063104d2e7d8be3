"""The device, the precision that is fastest on it, and how much memory it has."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def detect(cls, precision: str = "auto") -> Self:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # cuDNN's attention builds a plan for every new sequence length, and no two of our packs are alike.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if precision == "auto":
            precision = "bfloat16" if _has_native_bfloat16(device) else "float32"
        return cls(device, DTYPES[precision])

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def free_bytes(self) -> int:
        if not self.is_cpu:
            return torch.cuda.mem_get_info(self.device)[0]
        # In a container the machine's free memory says nothing of what may be used.
        limits = [text for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]
        held = psutil.Process().memory_info().rss
        return max(1, min([psutil.virtual_memory().available, *(int(limit) - held for limit in limits)]))

    def __str__(self) -> str:
        name = f"CPU, {torch.get_num_threads()} threads" if self.is_cpu else torch.cuda.get_device_name(self.device)
        return f"{name}, {self.precision}"


def _has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 can be a hundred times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # oneDNN also says yes to plain AVX-512, on which it only emulates the format.
    return platform.machine() != "x86_64" or bool(torch.cpu._is_avx512_bf16_supported())
