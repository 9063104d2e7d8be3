"""Finding a model's files, and what can be learned from them without loading torch."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from headway.errors import BadInputError, FaultError
from headway.spec.models import Model

COMPANION_FILES = (
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)
"""What a model needs besides its configuration and weights. Training changes none of it."""

_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


def check_model(model: Model) -> None:
    """Make sure that the model exists, at the cost of one small file at most."""
    if Path(model.name).is_absolute():
        _check_folder(Path(model.name), model.name)
        return
    with _asking_the_hub(model):
        _from_the_hub(model, "config.json")


def fetch_model(model: Model) -> Path:
    """The model's folder, downloaded first if it is on the hub."""
    folder = Path(model.name)
    if not folder.is_absolute():
        from huggingface_hub import snapshot_download

        patterns = ["config.json", *_WEIGHT_FILES, *COMPANION_FILES, *["*.py"] * model.trust_remote_code]
        with _asking_the_hub(model):
            folder = Path(snapshot_download(model.name, revision=model.revision, allow_patterns=patterns))
    _check_folder(folder, model.name)
    return folder


def cannot_load(folder: Path, error: Exception) -> BadInputError:
    cause = str(error).partition("\n")[0]
    if "trust_remote_code" in str(error):
        cause = "it needs its own Python code to be run; if you trust that code, set model.trustRemoteCode to true"
    return BadInputError(f"cannot load the model in {folder}: {cause}")


def has_chat_template(model: Model) -> bool:
    config = _small_file(model, "tokenizer_config.json")
    if config and _read_json(config).get("chat_template"):
        return True
    return any(_small_file(model, name) for name in ("chat_template.jinja", "chat_template.json"))


def fingerprint(model: Model) -> str:
    """Tells one model from another. A folder may move, so it is known by the two ends of each weight file."""
    if not Path(model.name).is_absolute():
        return f"{model.name}@{model.revision or 'main'}"
    digest, span = hashlib.sha256(), 1 << 20
    for path in sorted(Path(model.name).glob(_WEIGHT_FILES[0])):
        with path.open("rb") as file:
            digest.update(file.read(span))
            file.seek(-min(span, path.stat().st_size), os.SEEK_END)
            digest.update(file.read(span))
    return digest.hexdigest()


def _small_file(model: Model, name: str) -> Path | None:
    if Path(model.name).is_absolute():
        return path if (path := Path(model.name, name)).exists() else None
    from huggingface_hub import errors

    with _asking_the_hub(model), suppress(errors.EntryNotFoundError):
        return _from_the_hub(model, name)
    return None


def _from_the_hub(model: Model, name: str) -> Path:
    """A copy in the cache will do for a check. `fetch_model` asks the hub what is current."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(model.name, name, revision=model.revision)
    return Path(cached if isinstance(cached, str) else hf_hub_download(model.name, name, revision=model.revision))


@contextmanager
def _asking_the_hub(model: Model) -> Iterator[None]:
    from huggingface_hub import errors

    unknown = f"unknown model '{model.name}': it is not a folder beside the run file, and"
    try:
        yield
    except errors.GatedRepoError:
        raise BadInputError(
            f"the model '{model.name}' is gated: accept its terms on the hub, and set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise BadInputError(f"the model '{model.name}' has no revision '{model.revision}'") from None
    except errors.LocalEntryNotFoundError:
        raise BadInputError(f"{unknown} the hub could not be reached or would not give it") from None
    except errors.HFValidationError:
        raise BadInputError(f"{unknown} it is not a valid hub name") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise BadInputError(f"{unknown} the hub answered {status}; for a private model, set HF_TOKEN") from None
    except Exception as error:  # A full disk or a lost connection; the hub's HTTP library differs between releases.
        raise FaultError(f"cannot download the model '{model.name}': {error}") from error


def _check_folder(folder: Path, name: str) -> None:
    if not (folder / "config.json").is_file():
        raise BadInputError(f"unknown model '{name}': it is not a folder with a config.json")
    _read_json(folder / "config.json")
    if not any(folder.glob(_WEIGHT_FILES[0])):
        raise BadInputError(f"the model '{name}' has no safetensors weights, the only kind that Headway loads")
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model", "tekken.json")):
        raise BadInputError(f"the model '{name}' has no tokenizer files")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise BadInputError(f"{path} is not valid JSON: {error}") from None
