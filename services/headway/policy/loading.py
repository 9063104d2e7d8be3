"""Loading a policy, choosing its path, and saving it."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from headway.episodes.group import Segment
from headway.errors import BadInputError
from headway.policy.attention import IMPLEMENTATION
from headway.policy.gpu_metrics import watch_gpu
from headway.policy.hardware import Hardware
from headway.policy.module import Policy
from headway.policy.pack import Pack, Track
from headway.spec.models import Model
from headway.tasks.model_files import COMPANION_FILES, cannot_load

log = logging.getLogger(__name__)

# In these, tokens meet only in the attention interface, which is told of any window, and the logits are the head's
# product and nothing more. In other models one of those may fail silently, so each entry has a parity test.
FAST_MODELS = frozenset({"gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3"})
_PROBE_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}


def hardware_for(folder: Path, model: Model) -> Hardware:
    # GPT-2's logits lie around -100, where bfloat16 has steps of a half.
    needs_float32 = PreTrainedConfig.get_config_dict(folder)[0].get("model_type") == "gpt2"
    return Hardware.detect(
        "float32" if model.precision == "auto" and needs_float32 else model.precision, model.gpu_kernels
    )


def load_policy(
    folder: Path,
    hardware: Hardware,
    weights_dtype: torch.dtype,
    trust_remote_code: bool = False,
    like: Path | None = None,
) -> Policy:
    """With `like`, the folder gives only the weights, which must fit that model."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=AutoConfig.from_pretrained(like or folder, trust_remote_code=trust_remote_code),
            dtype=weights_dtype,
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except (OSError, SafetensorError, ValueError) as error:
        raise cannot_load(folder, error) from None
    model, report = loaded
    odd = [name for name, *_ in report["mismatched_keys"]] + list(report["unexpected_keys"] if like else [])
    if odd:
        raise BadInputError(f"the weights in {folder} do not fit the configuration of model.name, such as {min(odd)}")
    if missing := sorted(report["missing_keys"]):
        raise BadInputError(f"the model in {folder} lacks {len(missing)} of its weights, such as {missing[0]}")
    # Evaluation mode turns dropout off, which would make the trainer disagree with the sampler.
    policy = Policy(model.to(hardware.device), hardware).eval()
    if not hardware.is_cpu:
        watch_gpu(hardware.device)
    if _is_allowed_fast(model.config) and type(model).__module__.startswith("transformers."):
        _go_fast_if_right(policy)
    log.info(
        "loaded %s on %s, on the %s path", model.config.model_type, hardware, "fast" if policy.is_fast else "plain"
    )
    return policy


def save_policy(policy: Policy, source: Path, folder: Path) -> None:
    """Write a folder that plain transformers loads, with the tokenizer and generation settings of `source`."""
    # transformers loads generation settings that it refuses to save, so the original file is copied instead.
    policy.model.generation_config = GenerationConfig.from_model_config(policy.model.config)
    policy.model.save_pretrained(folder)
    for path in (path for pattern in COMPANION_FILES for path in source.glob(pattern)):
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def trial_pack(policy: Policy, length: int = 4) -> Pack:
    """A prompt and two answers, each of this many random tokens."""
    ids = np.random.default_rng(0).integers(policy.head.out_features, size=(3, length))
    prompt = Segment.given(ids[0])
    answers = [Segment.sampled(0, answer, np.zeros(length), np.zeros(length)) for answer in ids[1:]]
    return Pack.of([Track([prompt, answer], [answer]) for answer in answers])


def _is_allowed_fast(config: Any) -> bool:
    unusual = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    # These two rotary embeddings depend on the longest sequence in the call, and so on its neighbours in a pack.
    rope = str(getattr(config, "rope_parameters", ""))
    return (
        config.model_type in FAST_MODELS
        and not any(getattr(config, setting, None) for setting in unusual)
        and not any(kind in rope for kind in ("dynamic", "longrope"))
    )


@torch.no_grad()
def _go_fast_if_right(policy: Policy) -> None:
    """Score a small group both ways, in case this release of transformers has changed the model."""
    pack = trial_pack(policy)

    # Probed at the weights' own precision, so that float32 weights get the strict check.
    dtype = policy.head.weight.dtype
    probe = Policy(policy.model, replace(policy.hardware, dtype=dtype, compiler=None))
    plain = probe(pack, 1.0).logprobs_K
    original = policy.model.config._attn_implementation
    policy.model.set_attn_implementation(IMPLEMENTATION)
    probe.is_fast = True
    try:
        gap = (probe(pack, 1.0).logprobs_K - plain).abs().mean().item()
    except TypeError:  # The model no longer hands our keywords down to its attention.
        gap = float("inf")
    policy.is_fast = gap < _PROBE_TOLERANCE[dtype]
    if not policy.is_fast:
        log.warning("the fast path is off by %.3g for this model, so it takes the plain one", gap)
        policy.model.set_attn_implementation(original)
