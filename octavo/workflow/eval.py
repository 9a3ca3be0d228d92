"""The `eval` command: lm-eval tasks on the quantized graph."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from octavo.errors import InputError, require_integers
from octavo.generators.generator import BatchingConfig
from octavo.runtime.loader import load, load_reference_decoder
from octavo.runtime.model import Model
from octavo.runtime.model_info import ModelInfo
from octavo.utils.extras import require_extra
from octavo.utils.text_io import PathLike


class TaskResults(ModelInfo):
    results: dict[str, dict[str, Any]]  # by task, as lm-eval reports them
    num_fewshot: dict[str, int]
    task_versions: dict[str, Any]


class EvalResult(TaskResults):
    template: str  # "chat" or "none"
    against: TaskResults | None


def eval(
    model: Any,
    tasks: str | Sequence[str],
    *,
    include_path: PathLike | None = None,
    limit: int | None = None,
    against: Any = None,
    num_fewshot: int | None = None,
    chat: bool = False,
    cache_tokens: int | None = None,
    sequences: int | None = None,
    step_tokens: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    compile: bool | None = None,
    revision: str | None = None,
) -> EvalResult:
    """Run lm-eval's `tasks`, a list or comma-separated names, on `model` and optionally on `against`."""
    require_extra("eval", "lm_eval")
    require_integers(1, limit=limit)
    require_integers(0, num_fewshot=num_fewshot)
    batching = BatchingConfig(cache_tokens=cache_tokens, sequences=sequences, step_tokens=step_tokens)
    task_names = [name.strip() for name in tasks.split(",")] if isinstance(tasks, str) else list(tasks)
    task_manager = _create_task_manager(task_names, include_path)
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
    loaded_model.require_decoder()
    models = [loaded_model]
    if against is not None:
        models.append(load_reference_decoder(against, loaded_model, dtype=loaded_model.dtype, tokenizer=tokenizer))
    for candidate in models:
        if chat and not candidate.checkpoint.tokenizer.chat_template:
            raise InputError(f"--chat needs a chat template, and {candidate.checkpoint.name} has none")

    options = {"limit": limit, "num_fewshot": num_fewshot, "apply_chat_template": chat, "task_manager": task_manager}
    results = [_evaluate(candidate, batching, task_names, options) for candidate in models]
    return {**results[0], "template": "chat" if chat else "none", "against": None if against is None else results[1]}


def _create_task_manager(task_names: list[str], include_path: PathLike | None) -> Any:
    from lm_eval.tasks import TaskManager

    if not task_names:
        raise InputError("tasks is empty; name at least one lm-eval task")
    if include_path is not None and not Path(include_path).is_dir():
        raise InputError(f"--include-path {include_path} is not a directory")
    task_directory = None if include_path is None else str(include_path)
    # Indexing lm-eval's thousands of bundled tasks takes seconds, and a run of local tasks needs none of them.
    task_manager = TaskManager(include_path=task_directory, include_defaults=False)
    if not set(task_names) <= set(task_manager.all_subtasks):
        task_manager = TaskManager(include_path=task_directory)
    for name in task_names:
        if name not in task_manager.all_tasks:
            raise InputError(f"lm-eval has no task named {name!r}; for a task file of your own, pass --include-path")
    return task_manager


def _evaluate(model: Model, batching: BatchingConfig, task_names: list[str], options: dict[str, Any]) -> TaskResults:
    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable

    from octavo.integrations.lm_eval import OctavoLM

    report = simple_evaluate(OctavoLM(model, batching), tasks=task_names, log_samples=False, **options)
    return {
        "results": json.loads(json.dumps(report["results"], default=handle_non_serializable)),
        "num_fewshot": report["n-shot"],
        "task_versions": report["versions"],
        **model.describe(),
    }
