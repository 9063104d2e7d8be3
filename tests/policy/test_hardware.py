import psutil
import torch

from headway.policy import hardware


def test_a_containers_memory_limit_bounds_what_counts_as_free(tmp_path, monkeypatch):
    cpu, limit = hardware.Hardware(torch.device("cpu"), torch.float32), tmp_path / "memory.max"
    monkeypatch.setattr(hardware, "_CGROUP_LIMITS", [limit])
    limit.write_text(f"{psutil.Process().memory_info().rss + (64 << 20)}\n")
    assert 32 << 20 < cpu.free_bytes() < 96 << 20
    limit.write_text("max\n")
    assert cpu.free_bytes() > 96 << 20
