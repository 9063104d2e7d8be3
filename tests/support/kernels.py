"""The GPU path. Where there is no GPU, Triton's interpreter runs its kernels, and a graph is its pass run again."""

from dataclasses import replace

import pytest
import torch

from headway.policy.hardware import Hardware
from headway.policy.loading import load_policy

pytest.importorskip("triton", reason="Triton is made only for Linux")
ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="there is no GPU")


def kernel_hardware(precision="float32", compiler=None):
    return replace(Hardware.detect(precision), kernels=True, compiler=compiler)


def kernel_policy(folder, compiler=None):
    policy = load_policy(folder, kernel_hardware(compiler=compiler), torch.float32)
    assert policy.is_fast
    return policy
