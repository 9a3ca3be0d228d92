"""The command that runs an encoder."""

from collections.abc import Mapping
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option

import octavo
from octavo.cli import options
from octavo.cli.app import register_command
from octavo.cli.output import Result, format_execution, format_value

PANEL = "Run"
PRINTED_EMBEDDING_VALUES = 8
OUTSIDE_LABEL = "O"  # of a word that is in no entity


def print_predictions(result: Result) -> None:
    for prediction in result["outputs"]:
        print(format_value(_format_prediction(prediction)))
    Console(stderr=True).print(format_execution(result), style="dim", markup=False, highlight=False)


def _format_prediction(prediction: Mapping[str, Any]) -> str:
    if "answer" in prediction:
        return prediction["answer"]
    if "words" in prediction:
        return " ".join(
            word["word"] if word["label"] == OUTSIDE_LABEL else f"{word['word']}/{word['label']}"
            for word in prediction["words"]
        )
    if "embedding" in prediction:
        embedding = prediction["embedding"]
        return f"{_format_numbers(embedding[:PRINTED_EMBEDDING_VALUES])} ... (--json prints all {len(embedding)})"
    labels = [prediction["label"]] if "label" in prediction else prediction.get("labels", [])
    return "  ".join([*labels, _format_numbers(prediction["logits"])])


def _format_numbers(values: list[float]) -> str:
    return " ".join(f"{value:.4f}" for value in values)


@register_command(PANEL, print_predictions)
def predict(
    model: options.Model,
    texts: Annotated[list[str], Argument(help="Texts to classify or embed, or contexts to answer from.")],
    question: Annotated[str | None, Option(help="A question, or a reranker's query. It precedes each text.")] = None,
    pair: Annotated[str | None, Option(help="A sequence classifier's second text. It follows each text.")] = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
    compile: options.Compile = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Run an encoder on each text: an answer, class logits or an embedding."""
    return octavo.predict(
        model=model,
        texts=texts,
        question=question,
        pair=pair,
        revision=revision,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        compile=compile,
        tokenizer=tokenizer,
    )
