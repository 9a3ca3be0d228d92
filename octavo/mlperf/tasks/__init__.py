"""Preprocessing and scoring for each MLPerf benchmark, and for the user's own data."""

from octavo.mlperf.tasks.base import Task
from octavo.mlperf.tasks.cnn_dailymail import GPTJSummarizationTask, LlamaEdgeSummarizationTask, LlamaSummarizationTask
from octavo.mlperf.tasks.custom import CustomTask
from octavo.mlperf.tasks.open_orca import OpenOrcaTask
from octavo.mlperf.tasks.sentence_embedding import SentenceEmbeddingTask
from octavo.mlperf.tasks.sequence_classification import SequenceClassificationTask
from octavo.mlperf.tasks.squad import SquadTask
from octavo.mlperf.tasks.token_classification import TokenClassificationTask

__all__ = ["TASKS", "Task"]

_TASK_CLASSES = (
    SquadTask,
    GPTJSummarizationTask,
    LlamaSummarizationTask,
    LlamaEdgeSummarizationTask,
    OpenOrcaTask,
    CustomTask,
    SequenceClassificationTask,
    TokenClassificationTask,
    SentenceEmbeddingTask,
)
TASKS: dict[str, type[Task]] = {task_class.benchmark.name: task_class for task_class in _TASK_CLASSES}
