"""The hardware's limit: a run's arithmetic, with each prompt shared, at the speed of a large matrix product."""

import json
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from benchmarks.contestants import Timing
from benchmarks.trial import Trial
from headway.policy import onednn
from headway.policy.hardware import Hardware
from headway.spec.models import Model
from headway.tasks.chat import Chat
from headway.tasks.data import Dataset, prompt_of
from headway.tasks.model_files import fetch_model


def operations(trial: Trial, output: Path, timing: Timing) -> float:
    """Sampling is one pass, and training three, for the groups whose rewards differ."""
    disable_progress_bar()
    folder = fetch_model(Model(name=trial.model))
    config, chat, data = AutoConfig.from_pretrained(folder), Chat(folder), Dataset(trial.data)
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(config).model.layers
    per_token, per_answer_token = (
        2 * sum(each.numel() for each in layers.parameters()),
        2 * config.hidden_size * config.vocab_size,
    )
    per_pair = 4 * len(layers) * config.num_attention_heads * config.head_dim
    total = 0.0
    for group in map(json.loads, (output / "groups.jsonl").read_bytes().splitlines()):
        if group["outcome"] == "trained" and group["step"] <= len(timing.steps):
            prompt = len(chat.encode(prompt_of(data[group["row"]])))
            answer = timing.steps[group["step"] - 1]["answer_length"]
            of_answer = answer * (per_token + per_answer_token + per_pair * (prompt + answer / 2))
            one_pass = prompt * (per_token + per_pair * prompt / 2) + trial.group_size * of_answer
            total += one_pass * (4 if len(set(group["rewards"])) > 1 else 1)
    return total


def operations_per_second(on_gpu: bool) -> float:
    """The best of ten, by the faster of torch's product and oneDNN's, at the precision that a run gets."""
    hardware = Hardware.detect() if on_gpu else Hardware.of(torch.device("cpu"))
    size = 8192 if on_gpu else 1536
    square = torch.randn(size, size, device=hardware.device, dtype=hardware.dtype)
    packed, best = onednn.pack(square, size) if onednn.can_pack(square) else None, float("inf")
    for attempt in range(20):
        hardware.synchronize()
        began = time.perf_counter()
        _ = square @ square.T if packed is None or attempt % 2 else onednn.packed_linear(square, packed)
        hardware.synchronize()
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best
