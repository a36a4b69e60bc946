"""`publish`: a saved model to the Hub."""

import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id

from .card import model_card
from .errors import InputError
from .files import StrPath, read_json, write_text
from .saved import load_model
from .training.run_folder import RECORD


def publish(model: StrPath, repo_id: str, *, private: bool = False, token: str | None = None) -> str:
    """Upload the weights, processor, code and a generated card in one commit. Returns the repository's URL."""
    validate_repo_id(repo_id)
    network, processor = load_model(model)
    record = read_json(file) if (file := Path(model, RECORD)).exists() else None
    return upload(network, processor, record, repo_id, private=private, token=token)


def upload(network: Any, processor: Any, record: dict | None, repo_id: str, private: bool, token: str | None) -> str:
    if not (token := token or get_token()):
        raise InputError("Publishing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
    hub = HfApi(token=token)
    try:
        repository = hub.create_repo(repo_id, private=private or None, exist_ok=True)
        # Saved afresh, so that nothing else that lies in the model's folder can go up.
        with tempfile.TemporaryDirectory() as folder:
            network.save_pretrained(folder)
            processor.save_pretrained(folder)
            write_text(Path(folder, "README.md"), model_card(network.config, processor, record, repository.repo_id))
            hub.upload_folder(repo_id=repository.repo_id, folder_path=folder, commit_message="Upload with hf_mcan")
    except HfHubHTTPError as error:
        raise InputError(
            f"The Hub refused {repo_id} ({error.response.status_code} {error.server_message or ''}). Check that the "
            "token is valid and may write there."
        ) from error
    except OSError:
        raise
    except Exception as error:  # the HTTP client's errors, whose classes change between releases of the Hub library
        if "httpx" not in type(error).__module__:
            raise
        raise InputError(f"Cannot reach the Hub: {error}") from error
    return str(repository)
