"""The commands. Each is one call of the library."""

import atexit
import gc
import io
import logging
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer
from typer import Argument, Context, Option

from . import options as o
from .options import library_keywords, with_flags
from .printing import say, say_answers, say_cache, say_inspection, say_json, say_question, say_scores

app = typer.Typer(
    help="Train, score and ask MCAN and other co-attention models for visual question answering.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main() -> None:
    # Importing torch and transformers makes a million objects that last. Looking through them takes seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # Windows would take a code page, which lacks most letters
    handler = logging.StreamHandler()
    logger = logging.getLogger("hf_mcan")
    logger.addHandler(handler)
    handler.setFormatter(_Formatter())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.showwarning = lambda message, *_: logger.warning(message)
    try:
        app(prog_name="hf-mcan")
    except Exception as error:
        from hf_mcan.support.errors import USER_ERRORS

        if not isinstance(error, USER_ERRORS) or os.environ.get("HF_MCAN_DEBUG"):
            raise
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def library() -> ModuleType:
    from transformers.utils import logging as transformers_logging

    import hf_mcan

    # Its bars for loading and saving weights flash by. This leaves the Hub's download bars on.
    transformers_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"delay": 2}))
    return hf_mcan


@app.command()
def demo(context: Context, output: o.Output = Path("demo-model"), device: o.Device = "auto") -> None:
    """Ask the pretrained model about a photograph, and then fine-tune it on a small public data set."""
    result = library().demo(**library_keywords(context), on_answer=say_question)
    say(f"\nThe heatmap of that answer is in {result['heatmap']}\n\nAfter fine-tuning on easy-VQA:")
    say_scores(result["scores"])
    say_question(f"{result['image']}\n{result['question']}", result["answers"])


@app.command()
@with_flags(o.READING, o.RUNNING, o.TRAINING)
def train(
    context: Context,
    data: o.Data,
    output: o.Output,
    eval: Annotated[
        list[str] | None, Option(metavar="DATA", help="Data to score on. By default, part of DATA.")
    ] = None,
    group_by: Annotated[str | None, Option(metavar="COLUMN", help="Hold out by this column, not by image.")] = None,
    model: Annotated[
        str | None,
        Option(help="mcan, hiecoatt-parallel, hiecoatt-alternating, ban, dcn, mfb, mfh, butd, or a plug-in's."),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="Seeds the weights and the order of the data.")] = 0,
    resume: Annotated[bool, Option("--resume", metavar="", help="Go on with the run in the output folder.")] = False,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
    batch_size: Annotated[int | None, Option(help="Questions in one update.", rich_help_panel=o.MODEL)] = None,
    learning_rate: Annotated[float | None, Option(help="The peak rate.", rich_help_panel=o.MODEL)] = None,
) -> None:
    """Fine-tune the pretrained model on questions about images, or train another, and save it."""
    record = library().train(**library_keywords(context, "as_json"))
    if as_json:
        return say_json(record)
    if record["scores"]:
        scored = ", ".join(record.get("scored_data") or ["the held-out questions"])
        say(f"On {scored}" + (", before the final fit on all of them:" if record["refitted"] else ":"))
        say_scores(record["scores"] | {"by_question": record.get("by_question")})
    return say(f"Saved in {output}")


@app.command()
def distill(
    context: Context,
    pictures: Annotated[list[Path], Argument(metavar="PICTURES...", help="Folders of pictures, without labels.")],
    pool: Annotated[list[str], Option(metavar="DATA", help="Questions to ask from, with answers and picture ids.")],
    output: o.Output,
    eval: Annotated[list[str] | None, Option(metavar="DATA", help="Data to score on, and never to train on.")] = None,
    teacher: Annotated[str | None, Option(help="A BLIP-VQA's folder or Hub id.")] = None,
    preset: Annotated[str | None, Option(help="Whose encoders it reads through: balanced or tiny.")] = None,
    epochs: Annotated[int | None, Option(min=0, help="Passes over the teacher's answers.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any config or recipe field. May repeat.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="Seeds the weights and the order of the data.")] = 0,
    resume: Annotated[bool, Option("--resume", metavar="", help="Go on with the run in the output folder.")] = False,
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
) -> None:
    """Pretrain a model on a teacher's answers, as mcan-base was."""
    scores = library().distill(**library_keywords(context))["scores"]
    if scores:
        say_scores(scores)
    say(f"Saved in {output}")


@app.command()
@with_flags(o.READING)
def inspect(
    context: Context,
    data: o.Data,
    as_json: o.Json = False,
) -> None:
    """Say how DATA is read, and what is repeated, conflicting or missing in it."""
    (say_json if as_json else say_inspection)(library().inspect(**library_keywords(context, "as_json")))


@app.command()
def label(
    context: Context,
    pictures: Annotated[
        list[str], Argument(metavar="PICTURES...", help="Folders of pictures, or a table of questions.")
    ],
    output: o.Output,
    questions: o.Questions = None,
    choices: o.Choices = None,
    teacher: Annotated[
        str | None, Option(help="BLIP-VQA by default; a chat model, one of ours, or the server's.")
    ] = None,
    server: Annotated[str | None, Option(metavar="URL", help="Send the pictures to this OpenAI-style server.")] = None,
    images: o.Images = None,
    column: o.Column = None,
    encoding: o.Encoding = None,
    skip_missing: o.SkipMissing = False,
    device: o.Device = "auto",
) -> None:
    """Have a teacher answer questions about pictures. Run it again to go on after an interruption."""
    counts = library().label(**library_keywords(context))
    say(f"{output} has {counts['rows']:,} rows, of which {counts['unanswered']:,} have no answer")


@app.command()
def review(
    context: Context,
    table: Annotated[Path, Argument(metavar="TABLE", help="From `label` or `predict`. It is changed in place.")],
    images: o.Images = None,
    column: o.Column = None,
    encoding: o.Encoding = None,
    port: o.Port = 7861,
) -> None:
    """Accept or correct a table's answers in the browser."""
    library().review(**library_keywords(context))


@app.command()
@with_flags(o.READING, o.RUNNING)
def evaluate(
    context: Context,
    model: o.Model,
    data: o.Data,
    as_json: o.Json = False,
    variant: Annotated[
        str, Option(help="Whose VQA score: official-2021, mcan-vqa, mmf, lmms-eval or vizwiz.")
    ] = "official-2021",
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page of the errors.")] = None,
    results: Annotated[Path | None, Option(metavar="TABLE", help="Also write each question's result.")] = None,
    precision: Annotated[
        float | None, Option(metavar="PERCENT", help="Say how much is automated at this precision, in place of 95.")
    ] = None,
) -> None:
    """Score a model on questions with answers."""
    (say_json if as_json else say_scores)(library().evaluate(**library_keywords(context, "as_json")))


@app.command()
@with_flags(o.READING, o.RUNNING)
def predict(
    context: Context,
    model: o.Model,
    data: o.Data,
    output: o.Output,
    format: Annotated[
        str | None, Option(help="By default as the output ends; or for a server, vqa, vizwiz or gqa.")
    ] = None,
    scores: Annotated[bool, Option("--scores", metavar="", help="Add each answer's score.")] = False,
    top_k: Annotated[int | None, Option(min=1, help="Add this many best answers.")] = None,
    expect: Annotated[
        str | None, Option(metavar="DATA", help="A questions file whose ids must all be answered.")
    ] = None,
    questions: o.Questions = None,
    choices: o.Choices = None,
    threshold: o.Threshold = None,
    precision: o.Precision = None,
) -> None:
    """Answer many questions into a file, or the same questions for a folder. Run it again to go on after a stop."""
    counts = library().predict_to_file(**library_keywords(context))
    say(f"Wrote {counts.pop(None, 0):,} answers to {output}")
    for reason, count in counts.most_common():
        say(f"Withheld {count:,}: {reason}")


@app.command()
def ask(
    context: Context,
    model: o.Model,
    image: Annotated[str, Argument(metavar="IMAGE", help="A path or URL; with --features, an image's id will do.")],
    question: Annotated[str, Argument(metavar="QUESTION")],
    top_k: Annotated[int, Option(min=1, help="How many answers to show.")] = 5,
    as_json: o.Json = False,
    plot: Annotated[Path | None, Option(metavar="PNG", help="Draw the answers and the attention.")] = None,
    layer: Annotated[int | None, Option(help="Also draw this layer's attention maps, counted from 0.")] = None,
    head: Annotated[int | None, Option(help="Draw this head, not the mean of the heads.")] = None,
    features: o.Features = None,
    device: o.Device = "auto",
    choices: o.Choices = None,
    threshold: o.Threshold = None,
    precision: o.Precision = None,
) -> None:
    """Answer one question about one image."""
    answers = library().ask(**library_keywords(context, "as_json"))
    if not as_json:
        return say_answers(answers)
    if answers.withheld:
        typer.echo(f"Withheld: {answers.withheld}", err=True)
    return say_json(answers)


@app.command()
def extract(
    context: Context,
    source: Annotated[list[Path], Argument(metavar="SOURCE...", help="Images, or other programs' feature files.")],
    output: o.Output,
    encoder: o.Encoder = None,
    grid: o.Grid = None,
    image_size: o.ImageSize = None,
    feature_width: o.FeatureWidth = None,
    skip_missing: o.SkipMissing = False,
    device: o.Device = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", metavar="", help="Replace another picture of the same name.")
    ] = False,
) -> None:
    """Put images or feature files into a feature store."""
    say(f"{output} holds {len(library().extract(**library_keywords(context))):,} images")


@app.command()
def cache(
    context: Context,
    prune_to: Annotated[
        float | None, Option(metavar="GB", min=0, help="Delete the oldest encodings until this much is left.")
    ] = None,
) -> None:
    """Show the cache of encoded pictures and questions, or make it smaller."""
    say_cache(library().cache(**library_keywords(context)))


@app.command()
def convert(
    context: Context,
    checkpoint: Annotated[Path, Argument(metavar="PKL", help="An mcan-vqa or OpenVQA checkpoint.")],
    config: Annotated[Path, Option(metavar="YML", help="The configuration that it was trained with.")],
    answers: Annotated[Path, Option(metavar="JSON", help="Its answer_dict.json, or GQA's dicts.json.")],
    output: o.Output,
    questions: Annotated[list[Path] | None, Option(metavar="JSON", help="Train, val, test, then VG questions.")] = None,
    trust_answer_order: Annotated[
        bool, Option("--trust-answer-order", metavar="", help="Accept another order of the 3,129.")
    ] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Import a checkpoint of mcan-vqa or OpenVQA."""
    model, _ = library().convert(**library_keywords(context))
    say(f"Saved {model.config.model_type} with {model.num_parameters():,} parameters in {output}")


@app.command()
@with_flags(o.READING, o.RUNNING, o.TRAINING)
def compare(
    context: Context,
    data: o.Data,
    eval: Annotated[list[str], Option(metavar="DATA", help="Data to score on.")],
    output: o.Output,
    models: Annotated[
        list[str] | None, Option("--model", help="NAME, or NAME:SETTING=VALUE,... May repeat. By default, all.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Runs of each model.")] = 3,
    redo: Annotated[list[str] | None, Option(metavar="MODEL", help="Train this model again. May repeat.")] = None,
) -> None:
    """Train several models alike, and write a table and a plot. Run it again to go on after an interruption."""
    library().compare(**library_keywords(context))
    say((output / "results.md").read_text(encoding="utf-8") if os.environ.get("RANK", "0") == "0" else "")


@app.command()
def export(
    context: Context,
    model: o.Model,
    output: o.Output,
    int8: Annotated[bool, Option("--int8", metavar="", help="Quantise the weights.")] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Write the model, its image encoder and its tokenizer for ONNX Runtime."""
    for name, difference in library().export(**library_keywords(context)).items():
        say(f"{name}: within {difference:.1e} of PyTorch")
    say(f"Saved in {output}")


@app.command()
def download(context: Context, model: o.Model, output: o.Output, overwrite: o.Overwrite = False) -> None:
    """Save a model together with its encoders, for a machine that has no network."""
    library().download(**library_keywords(context))
    say(f"Saved in {output}")


@app.command()
def publish(
    context: Context,
    model: o.Model,
    repo_id: Annotated[str, Argument(metavar="REPO_ID", help="OWNER/NAME on the Hub.")],
    private: Annotated[
        bool | None,
        Option(
            "--private/--public",
            metavar="",
            help="A new repository is private unless --public. --private refuses a public one.",
        ),
    ] = None,
) -> None:
    """Upload a model to the Hub, with a model card."""
    say(library().publish(**library_keywords(context)))


@app.command()
def serve(
    context: Context,
    model: o.Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: o.Port = 7860,
    max_upload_mb: Annotated[int, Option(min=1, help="The largest picture that a visitor may upload.")] = 20,
    device: o.Device = "auto",
    examples: Annotated[
        list[Path] | None, Option("--example", help="A picture, or a folder, to offer visitors. May repeat.")
    ] = None,
    questions: Annotated[list[str] | None, Option("--question", help="A question to offer them. May repeat.")] = None,
    threshold: o.Threshold = None,
    precision: o.Precision = None,
) -> None:
    """Serve a web page and an HTTP API for asking a model."""
    library().serve(**library_keywords(context))
