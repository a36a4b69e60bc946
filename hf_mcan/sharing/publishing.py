"""`publish` and `push_to_hub`: a model, its processor and a generated card to the Hub."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id
from safetensors.torch import load_file

from ..models.modeling_vqa import VQAPreTrainedModel
from ..processing.processor import MCANProcessor
from ..saving.card import model_card
from ..saving.loading import load_model
from ..support.errors import InputError
from ..support.files import StrPath, read_json
from ..training.run_folder import RECORD


def publish(model: StrPath, repo_id: str, *, private: bool = False, token: str | None = None) -> str:
    """Upload a saved model in one commit. Returns the commit's URL."""
    validate_repo_id(repo_id)
    network, processor = load_model(model)
    return str(upload(network, repo_id, processor, private=private or None, token=token))


def upload(
    network: Any,
    repo_id: str,
    processor: MCANProcessor | None = None,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    tags: list[str] | None = None,
    max_shard_size: int | str = "50GB",
    **commit_options: Any,
) -> Any:
    """What `push_to_hub` does. Without a processor, it takes the one saved where the model was loaded from."""
    if not (token := token if isinstance(token, str) else get_token()):
        raise InputError("Publishing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
    if processor is None and Path(network.name_or_path, "processor_config.json").exists():
        processor = MCANProcessor.from_pretrained(network.name_or_path)
    hub = HfApi(token=token)
    with _asking_the_hub(repo_id):
        repo_id = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
    # Saved afresh, so that nothing else that lies in the model's folder can go up.
    with tempfile.TemporaryDirectory() as folder:
        network.save_pretrained(folder, max_shard_size=max_shard_size)
        if processor is not None:
            processor.save_pretrained(folder)
        card = model_card(network.config, processor, _record_of(network), repo_id, tags)
        Path(folder, "README.md").write_text(card, encoding="utf-8")
        with _asking_the_hub(repo_id):
            return hub.upload_folder(repo_id=repo_id, folder_path=folder, **commit_options)


@contextmanager
def _asking_the_hub(repo_id: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        raise InputError(
            f"The Hub refused {repo_id} ({error.response.status_code} {error.server_message or ''}). Check that the "
            "token is valid and may write there."
        ) from error
    except (TypeError, ValueError):
        raise
    except Exception as error:  # the HTTP library, and so its errors, differ between versions of `huggingface_hub`
        raise InputError(f"Cannot reach the Hub: {error}") from error


def _record_of(network: Any) -> dict | None:
    """The training record, unless the weights have changed since its scores were measured."""
    folder = Path(network.name_or_path)
    if not (network.name_or_path and (folder / RECORD).exists()):
        return None
    saved = load_file(folder / "model.safetensors")
    same = all(name in saved and torch.equal(saved[name], now.cpu()) for name, now in network.state_dict().items())
    return read_json(folder / RECORD) if same else None


VQAPreTrainedModel.uploader = upload
