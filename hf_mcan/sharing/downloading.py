"""`download`: a model with its frozen encoders in one folder, for a machine that has no network."""

from pathlib import Path

from ..formats.models import leave_out_probe
from ..saving.history import RECORD, History
from ..saving.loading import load_model, record_folder
from ..saving.writing import check_replaceable, model_files, saving_model
from ..support.errors import InputError
from ..support.files import StrPath, read_json, write_json
from ..support.outputs import claimed, holds_files


def download(model: StrPath, output: StrPath, *, overwrite: bool = False) -> None:
    """Save a model's folder, a Hub id or `mcan-base` in `output`, which then needs no other file."""
    if holds_files(Path(output)) and not overwrite:
        raise InputError(f"{output} is not empty. Choose another folder, or replace the model with --overwrite.")
    network, processor = load_model(model)
    leave_out_probe(network, processor)
    processor.encoder = processor.encoder and processor.encoder.as_local()
    processor.question_encoder = processor.question_encoder and processor.question_encoder.as_local()
    record = record_folder(network)
    with claimed(output):
        check_replaceable(output, model_files(model))
        with saving_model(network, processor, History.of(network, record), output) as draft:
            if record:
                write_json(draft / RECORD, read_json(record / RECORD))
