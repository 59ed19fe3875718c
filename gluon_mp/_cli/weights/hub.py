"""Fetches a model from Hugging Face."""

import contextlib
import logging
from pathlib import Path

from ..errors import InputError, last_line

WEIGHTS = "model.safetensors"
CONFIGS = ("config.json", "preprocessor_config.json")


def download(name: str) -> Path:
    """The safetensors file of `OWNER/NAME[@REVISION]`, in the hub's cache with its settings."""
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError as error:
        raise InputError(f"hf:{name} needs `pip install huggingface_hub` ({error})") from error
    repository, _, revision = name.partition("@")

    def fetch(file: str, revision: str | None) -> Path:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it warns of each retry
    try:
        weights = fetch(WEIGHTS, revision or None)
        for config in CONFIGS:
            with contextlib.suppress(errors.EntryNotFoundError):
                fetch(config, weights.parent.name)  # the commit that the weights came from
        return weights
    except errors.HFValidationError:
        cause = "write it as hf:OWNER/NAME"
    except errors.LocalEntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        cause = (
            f"the hub cannot be reached ({last_line(error.__cause__ or error)})"
            if response is None
            else f"the hub answers with status {response.status_code}; check the name and HF_TOKEN"
        )
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the hub, and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        cause = "the hub has no such model; check the name, or set HF_TOKEN if it is private"
    except errors.EntryNotFoundError:
        cause = f"it lacks {WEIGHTS}, and pickled weights are never read"
    except Exception as error:  # a broken transfer, whose type depends on the hub's HTTP client
        cause = last_line(error)
    raise InputError(f"cannot get hf:{name}: {cause}")
