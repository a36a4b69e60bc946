"""What `from_pretrained` and `push_to_hub` do in this package, beyond what a checkpoint's own code does."""

from pathlib import Path

from ..formats.models import UNUSED_WEIGHTS, upgrade_model
from ..models.answer_head import VQAForAnswering
from ..models.modeling_vqa import Storage
from ..processing.processor import MCANProcessor
from ..saving.adapters import adapter_folder, base_of, name_base_when_saved
from ..saving.origin import Origin
from .publishing import upload


class PackageStorage(Storage):
    unused_weights = UNUSED_WEIGHTS

    def before_loading(self, source: str | Path | None, keywords: dict) -> tuple[str | Path | None, dict]:
        """For an adapter's folder, give the arguments that load its base and then the adapter."""
        folder = source and adapter_folder(source, keywords)
        if not folder:
            return source, keywords
        base, revision = base_of(folder)
        adapter_keywords = (keywords.get("adapter_kwargs") or {}) | {"_adapter_model_path": str(folder)}
        return base, keywords | {"revision": revision, "subfolder": "", "adapter_kwargs": adapter_keywords}

    def after_loading(
        self, model: VQAForAnswering, source: str | Path | None, keywords: dict, resized: set[str]
    ) -> None:
        model.origin = None if source is None else Origin.of(str(model.name_or_path), keywords)
        upgrade_model(model, source, keywords, has_new_head=bool(resized))

    def after_adding_adapter(self, model: VQAForAnswering) -> None:
        name_base_when_saved(model.peft_config, model.origin)

    def upload(self, model: VQAForAnswering, repo_id: str, processor: MCANProcessor | None, keywords: dict) -> str:
        return upload(model, repo_id, processor, **keywords)
