"""What a folder of sentence-transformers declares about its model's vectors."""

from __future__ import annotations

from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.folder import read_json
from onnxfit.reading.job import Job

POOLS = {"cls": "first", "mean": "mean", "lasttoken": "last"}


def declared_pooling(job: Job) -> str | None:
    """As --pool spells it."""
    for path in job.model.folder.companions(("?_Pooling/config.json",)):
        settings = read_json(path)
        modes = [
            key.removeprefix("pooling_mode_")
            for key, value in settings.items()
            if value is True and key.startswith("pooling_mode_")
        ]
        mode = settings.get("pooling_mode") or "+".join(modes).removesuffix("_token").removesuffix("_tokens")
        if str(mode) not in POOLS:
            raise UserError(
                f"{path}: onnxfit cannot pool by {quoted([mode])}. "
                "Export the model with its pooling, or remove this file."
            )
        return POOLS[mode]
    return None


def declared_modules(job: Job) -> list[str]:
    """Such as "Pooling" and "Normalize"."""
    path = job.model.folder.companion("modules.json")
    return [str(module.get("type")).rpartition(".")[2] for module in read_json(path)] if path else []
