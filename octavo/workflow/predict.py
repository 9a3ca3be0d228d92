"""The `predict` command: run an encoder on the user's texts."""

from collections.abc import Iterable
from typing import Any

import torch

from octavo.data import Row, validate_text
from octavo.errors import InputError
from octavo.generators.generator import BatchingConfig
from octavo.mlperf.tasks.encoder import EncoderTask, Prediction
from octavo.mlperf.tasks.sequence_classification import SequenceClassificationTask
from octavo.mlperf.tasks.squad import SquadTask
from octavo.runtime.loader import load
from octavo.runtime.model import Model
from octavo.runtime.model_info import ModelInfo
from octavo.workflow.common.calibration_data import select_task

Texts = str | Iterable[str]


class PredictResult(ModelInfo):
    outputs: list[Prediction]


def predict(
    model: Any,
    texts: Texts,
    *,
    question: Texts | None = None,
    pair: Texts | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    compile: bool | None = None,
    revision: str | None = None,
) -> PredictResult:
    """Return the answer, the logits or the embedding of each text. The other options are those of `load`.

    Args:
        question: The first segment, before each text: a question to answer from the text, or a reranker's query.
        pair: A sequence classifier's second segment, after each text. Both may also be lists, with one per text.
    """
    loaded_model = load(
        model,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        tokenizer=tokenizer,
        compile=compile,
        revision=revision,
    )
    task = create_task(loaded_model, texts, question=question, pair=pair)
    for sample in task.samples:
        loaded_model.limits.check(sample.tokens)
    engine = loaded_model.create_engine(task.samples, None, BatchingConfig())
    outputs = {output.key: output.values.copy() for output in engine.stream(task.samples)}
    predictions = task.create_predictions([outputs[index] for index in range(task.sample_count)])
    return {"outputs": predictions, **loaded_model.describe()}


def create_task(
    model: Model, texts: Texts, *, question: Texts | None = None, pair: Texts | None = None
) -> SquadTask | EncoderTask:
    """Validate the inputs against the model's head, and return its task with one row per text."""
    name = model.checkpoint.name
    if model.is_causal:
        raise InputError(f"{name} is a causal language model, but this operation needs an encoder; use `generate`")
    task_class = select_task(model, None)
    text_list = _parse_texts(texts, "texts")
    questions = _broadcast_texts(question, "question", len(text_list))
    pairs = _broadcast_texts(pair, "pair", len(text_list))

    rows: list[Row]
    if task_class is SquadTask:
        if question is None or pair is not None:
            raise InputError(f"{name} answers a question from each text; pass --question, and no --pair")
        rows = [{"context": text, "question": first} for text, first in zip(text_list, questions)]
    elif task_class is not SequenceClassificationTask and (question is not None or pair is not None):
        raise InputError(f"{name} is a {task_class.benchmark.name} model, which takes neither --question nor --pair")
    elif question is None:
        rows = [{"text": text, "text_pair": second} for text, second in zip(text_list, pairs)]
    elif pair is None:
        rows = [{"text": first, "text_pair": text} for text, first in zip(text_list, questions)]
    else:
        raise InputError("pass --question, which precedes each text, or --pair, which follows it, but not both")
    assert issubclass(task_class, SquadTask | EncoderTask)
    unlabelled_rows = [row | {"output": None} for row in rows]
    return task_class(unlabelled_rows, model.checkpoint.tokenizer, config=model.checkpoint.config)


def _parse_texts(texts: Any, name: str) -> list[str]:
    is_batch = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | dict | set)
    entries = list(texts) if is_batch else [texts]
    if not entries:
        raise InputError(f"{name} is empty; pass at least one text")
    for index, entry in enumerate(entries):
        if not isinstance(entry, str):
            raise InputError(f"{name}[{index}] must be a string, got {type(entry).__name__}")
        validate_text(entry, f"{name}[{index}]")
    return entries


def _broadcast_texts(texts: Texts | None, name: str, count: int) -> list[Any]:
    """Return `count` entries: the one text, or None, repeated, or each text of a list."""
    if texts is None:
        return [None] * count
    entries = _parse_texts(texts, name)
    if len(entries) not in (1, count):
        raise InputError(f"{name} has {len(entries)} entries for {count} texts; pass one, or one for each text")
    return entries * count if len(entries) == 1 else entries
