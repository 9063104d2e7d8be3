"""What `headway info` shows."""

import platform
from importlib.metadata import version

from headway.policy.hardware import Hardware


def describe_machine() -> dict[str, str]:
    hardware = Hardware.detect()
    return {
        "headway": version("headway"),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "transformers", "grpcio")},
        "platform": platform.platform(),
        "device": str(hardware),
        "free memory": f"{hardware.free_bytes() / 2**30:.1f} GiB",
    }
