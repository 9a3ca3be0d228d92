"""Commands that run a decoder."""

from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Argument, Option

import octavo
from octavo import defaults
from octavo.cli import options, output
from octavo.cli.app import register_command
from octavo.cli.output import Result

PANEL = "Run"
SAMPLING_PANEL = "Sampling"


def _print_task_metrics(result: Result) -> None:
    reference_results = (result["against"] or {}).get("results")
    table = Table("task", "metric", "value", "standard error", title=output.format_execution(result))
    if reference_results:
        table.add_column("--against")
    for task, metrics in result["results"].items():
        for key, value in metrics.items():
            metric, has_filter, filter_name = key.partition(",")
            if not has_filter or metric.endswith("_stderr"):
                continue
            cells = [task, key.removesuffix(",none"), value, metrics.get(f"{metric}_stderr,{filter_name}", "")]
            if reference_results:
                cells.append(reference_results[task][key])
            table.add_row(*map(output.format_value, cells))
    output.print_plain(table)


@register_command(PANEL, output.print_completions)
def generate(
    model: options.Model,
    prompts: Annotated[list[str], Argument(help="Prompts, used as typed unless --chat is set.")],
    max_new_tokens: Annotated[int, Option(help="Maximum output length.")] = defaults.MAX_NEW_TOKENS,
    min_new_tokens: Annotated[int, Option(help="Minimum output length.")] = 0,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user message, in the chat template.")] = False,
    temperature: Annotated[float, Option(help="0 is greedy search.", rich_help_panel=SAMPLING_PANEL)] = 0.0,
    top_p: Annotated[float, Option(help="Nucleus sampling threshold.", rich_help_panel=SAMPLING_PANEL)] = 1.0,
    top_k: Annotated[
        int, Option(help="Keep the K most likely tokens; 0 keeps all.", rich_help_panel=SAMPLING_PANEL)
    ] = 0,
    repetition_penalty: Annotated[
        float, Option(help="Above 1, discourages repeated tokens.", rich_help_panel=SAMPLING_PANEL)
    ] = 1.0,
    seed: Annotated[int | None, Option(help="Makes sampling reproducible.", rich_help_panel=SAMPLING_PANEL)] = None,
    stop: Annotated[
        list[str] | None, Option(help="End the output before this text.", rich_help_panel=SAMPLING_PANEL)
    ] = None,
    logprobs: Annotated[
        int | None,
        Option(help="Add log-probabilities, with N alternatives, to the JSON.", rich_help_panel=SAMPLING_PANEL),
    ] = None,
    beams: Annotated[int, Option(help="Beam width; 1 is greedy search.")] = 1,
    length_penalty: Annotated[float, Option(help="A beam's score is divided by its length to this power.")] = 1.0,
    early_stopping: Annotated[bool, Option(help="Stop once there are --beams finished hypotheses.")] = False,
    stop_ids: Annotated[
        list[int] | None, Option("--stop-id", help="A stop token id. Default: the model's EOS ids.")
    ] = None,
    cache: options.Cache = defaults.CACHE,
    cache_tokens: options.CacheTokens = None,
    sequences: options.Sequences = None,
    step_tokens: options.StepTokens = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
    compile: options.Compile = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Generate a completion of each prompt."""
    return octavo.generate(
        model=model,
        prompts=prompts,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        chat=chat,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        logprobs=logprobs,
        beams=beams,
        length_penalty=length_penalty,
        early_stopping=early_stopping,
        stop_ids=stop_ids,
        cache=cache,
        cache_tokens=cache_tokens,
        sequences=sequences,
        step_tokens=step_tokens,
        revision=revision,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        compile=compile,
        tokenizer=tokenizer,
    )


@register_command(PANEL)
def perplexity(
    model: options.Model,
    data: options.TextData,
    against: Annotated[str | None, Option(help="A reference model, usually the float one.")] = None,
    window: options.Window = defaults.PERPLEXITY_WINDOW,
    windows: Annotated[int | None, Option(help="Use only the first N sequences.")] = None,
    skip: Annotated[int, Option(help="Ignore the first N positions of each sequence.")] = 0,
    columns: options.Columns = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Measure a decoder's perplexity, and its KL divergence from another model."""
    return octavo.perplexity(
        model=model,
        data=data,
        against=against,
        window=window,
        windows=windows,
        skip=skip,
        columns=options.parse_columns(columns),
        revision=revision,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        tokenizer=tokenizer,
    )


@register_command("Evaluate", _print_task_metrics)
def eval(
    model: options.Model,
    tasks: Annotated[str, Option(help="lm-eval task names, separated by commas.")],
    include_path: Annotated[Path | None, Option(help="A directory of task files. lm-eval runs their code.")] = None,
    limit: Annotated[int | None, Option(help="Use only the first N documents of each task.")] = None,
    against: Annotated[str | None, Option(help="A model to evaluate beside it, usually the float one.")] = None,
    num_fewshot: Annotated[int | None, Option(help="Number of few-shot examples. Default: the task's.")] = None,
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")] = False,
    cache_tokens: options.CacheTokens = None,
    sequences: options.Sequences = None,
    step_tokens: options.StepTokens = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
    compile: options.Compile = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Run lm-eval tasks on the quantized graph."""
    return octavo.eval(
        model=model,
        tasks=tasks,
        include_path=include_path,
        limit=limit,
        against=against,
        num_fewshot=num_fewshot,
        chat=chat,
        cache_tokens=cache_tokens,
        sequences=sequences,
        step_tokens=step_tokens,
        revision=revision,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        compile=compile,
        tokenizer=tokenizer,
    )


@register_command(PANEL)
def serve(
    model: options.Model,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs --api-key.")
    ] = defaults.SERVE_HOST,
    port: Annotated[int, Option(help="The port to listen on; 0 chooses a free one.")] = defaults.SERVE_PORT,
    api_key: Annotated[
        str | None, Option(help="The bearer token that clients must send.", envvar="OCTAVO_API_KEY")
    ] = None,
    max_model_len: Annotated[
        int | None, Option(help="Maximum prompt plus output length. Default: the model's.")
    ] = None,
    max_queue_length: Annotated[
        int, Option(help="Maximum number of unfinished sequences; more get status 429.")
    ] = defaults.SERVE_MAX_QUEUE_LENGTH,
    cache_tokens: options.CacheTokens = None,
    sequences: options.Sequences = None,
    step_tokens: options.StepTokens = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
    compile: options.Compile = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Serve a decoder through an OpenAI-compatible HTTP API, until SIGTERM or SIGINT."""
    return octavo.serve(
        model=model,
        host=host,
        port=port,
        api_key=api_key,
        max_model_len=max_model_len,
        max_queue_length=max_queue_length,
        cache_tokens=cache_tokens,
        sequences=sequences,
        step_tokens=step_tokens,
        revision=revision,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        compile=compile,
        tokenizer=tokenizer,
    )
