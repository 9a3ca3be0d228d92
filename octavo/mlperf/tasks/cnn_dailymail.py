"""MLPerf's CNN/DailyMail summarization benchmarks: GPT-J and Llama 3.1 8B."""

from typing import Any, ClassVar

from octavo.data import ID_FIELD, Field, Row
from octavo.data.columns import is_custom_instruction
from octavo.data.values import parse_text
from octavo.generators.search import Decoding
from octavo.mlperf import benchmarks
from octavo.mlperf.tasks.text_generation import STORED_TOKENS_FIELD, TextGenerationTask

# MLPerf's prompt templates, verbatim.
GPTJ_TEMPLATE = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:"
)
GPTJ_INSTRUCTION = "Summarize the following news article:"
LLAMA_TEMPLATE = (
    "Summarize the following news article in 128 tokens. Please output the summary only, without any other text."
    "\n\nArticle:\n{input}\n\nSummary:"
)


def _parse_instruction(value: Any) -> str | None:
    return parse_text(value) if is_custom_instruction(value) else None


class SummarizationTask(TextGenerationTask):
    hub_dataset = "abisee/cnn_dailymail:3.0.0"
    sample_file = "articles.jsonl"
    fields: ClassVar = {
        "input": Field(("input", "article", "document", "text", "context")),
        "output": Field(("output", "highlights", "summary"), role="reference"),
        "tok_input": STORED_TOKENS_FIELD,
        "id": ID_FIELD,
    }


class GPTJSummarizationTask(SummarizationTask):
    benchmark = benchmarks.GPTJ
    fields: ClassVar = SummarizationTask.fields | {
        "instruction": Field(("instruction",), required=False, parse=_parse_instruction)
    }
    decoding = Decoding(max_new_tokens=128, min_new_tokens=30, beams=4, early_stopping=True)
    max_prompt_tokens = 1919
    extra_vocab_size = 1

    def format_prompt(self, row: Row) -> str:
        return GPTJ_TEMPLATE.format(instruction=row["instruction"] or GPTJ_INSTRUCTION, input=row["input"])


class LlamaSummarizationTask(SummarizationTask):
    benchmark = benchmarks.LLAMA3_8B
    decoding = Decoding(max_new_tokens=128, min_new_tokens=1)

    def format_prompt(self, row: Row) -> str:
        return LLAMA_TEMPLATE.format(input=row["input"])


class LlamaEdgeSummarizationTask(LlamaSummarizationTask):
    benchmark = benchmarks.LLAMA3_8B_EDGE
