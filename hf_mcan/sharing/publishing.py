"""`publish` and `push_to_hub`: a model, its processor and a generated card to the Hub."""

import copy
import glob
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..checkpoints import is_pretrained
from ..formats.models import leave_out_probe
from ..models.answer_head import VQAForAnswering
from ..processing.processor import MCANProcessor
from ..saving.card import model_card
from ..saving.history import History
from ..saving.loading import load_model, record_folder, saved_processor
from ..saving.words import with_sorted_words
from ..support.errors import InputError
from ..support.files import StrPath
from ..support.runtime import logger
from .published_files import published_files, write_list


def publish(model: StrPath, repo_id: str, *, private: bool | None = None, token: str | None = None) -> str:
    """Upload a saved model in one commit. Returns the commit's URL.

    A new repository is private unless `private` is False. With True, one that exists and is public is refused.
    """
    with _asking_the_hub(repo_id):
        validate_repo_id(repo_id)
    network, processor = load_model(model)
    return str(upload(network, repo_id, processor, private=private, token=token))


def upload(
    network: VQAForAnswering,
    repo_id: str,
    processor: MCANProcessor | None = None,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    tags: list[str] | None = None,
    max_shard_size: int | str = "50GB",
    delete_patterns: list[str] | str | None = None,
    **commit_options: Any,
) -> str:
    """What `push_to_hub` does. Without a processor, it takes the one that was saved with the model."""
    token = token if isinstance(token, str) else get_token()
    if not token:
        raise InputError("Publishing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
    hub = HfApi(token=token)
    record = record_folder(network)
    processor = processor or saved_processor(network, token=token)
    if getattr(network, "probe", None) is not None:
        network = copy.deepcopy(network)
        processor = copy.copy(processor)
        leave_out_probe(network, processor)
    history = History.of(network, record)
    weights = None
    if processor:
        weights, processor = with_sorted_words(network, processor, is_trained=record is not None)
    if processor and network.config.has_grounder and processor.answers != network.config.answers:
        raise InputError("The model's answers have changed since its processor was saved. Pass `processor=`.")
    with _asking_the_hub(repo_id):
        repo_id = hub.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
        is_private = hub.model_info(repo_id).private
    if private and not is_private:
        raise InputError(f"{repo_id} exists and is public, so nothing was uploaded. Make it private on the Hub first.")
    with _asking_the_hub(repo_id):
        earlier = published_files(hub, repo_id, commit_options.get("revision"), commit_options.get("path_in_repo"))
    # Saved afresh, so that nothing else that lies in the model's folder can go up.
    with tempfile.TemporaryDirectory() as folder:
        network.save_pretrained(folder, state_dict=weights, max_shard_size=max_shard_size)
        if processor is not None:
            processor.save_pretrained(folder)
        card = model_card(network.config, processor, history, repo_id, tags)
        if record and history and is_pretrained(record):  # its own card also credits its data
            card = (record / "README.md").read_text(encoding="utf-8").replace(f"OWNER/{record.name}", repo_id)
        Path(folder, "README.md").write_text(card, encoding="utf-8")
        write_list(Path(folder))
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        lines = "".join(f"\n{file.stat().st_size:>15,} bytes  {file.relative_to(folder)}" for file in files)
        logger.info(f"Uploading to {repo_id}, which is {'private' if is_private else 'public'}:{lines}")
        stale = [name for name in earlier if not Path(folder, name).exists()]
        if stale:
            logger.info(f"Removing the earlier model's {', '.join(stale)}.")
        patterns = [delete_patterns] if isinstance(delete_patterns, str) else list(delete_patterns or [])
        patterns += map(glob.escape, stale)
        with _asking_the_hub(repo_id):
            return hub.upload_folder(repo_id=repo_id, folder_path=folder, delete_patterns=patterns, **commit_options)


@contextmanager
def _asking_the_hub(repo_id: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        advice = " The Hub is busy or down: try again later." if status == 429 or status >= 500 else ""
        advice += " Check that the token is valid and may write there." if status in (401, 403, 404) else ""
        raise InputError(f"The Hub refused {repo_id} ({status} {error.server_message or ''}).{advice}") from error
    except HFValidationError as error:
        raise InputError(str(error)) from error
    except (TypeError, ValueError):
        raise
    except Exception as error:  # the HTTP library, and so its errors, differ between versions of `huggingface_hub`
        raise InputError(f"Cannot reach the Hub: {error}") from error
