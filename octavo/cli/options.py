"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from octavo import defaults
from octavo.errors import InputError

MODEL_PANEL = "Model"
DATA_PANEL = "Data"
CALIBRATION_PANEL = "Calibration"
ENGINE_PANEL = "Engine"
LOADGEN_PANEL = "LoadGen"

# The files are listed here because the architecture registry imports PyTorch, which would slow `--help`.
RECIPE_NAMES = sorted({path.stem for path in Path(__file__).parent.parent.glob("language/**/recipes/*.yaml")})
BENCHMARK_NAMES = "bert, gptj, llama2-70b, llama3.1-8b, llama3.1-8b-edge or custom"


def parse_columns(pairs: list[str] | None) -> dict[str, str] | None:
    """Convert the values of `--column FIELD=NAME` to a mapping."""
    if not pairs:
        return None
    columns = {}
    for pair in pairs:
        field, separator, name = pair.partition("=")
        if not separator:
            raise InputError(f"--column takes FIELD=NAME, such as input=body; got {pair!r}")
        columns[field] = name
    return columns


Model = Annotated[str, Argument(help="A hub model, or the directory of a checkpoint, an artifact or an export.")]
FloatModel = Annotated[str, Argument(help="A hub model, or the directory of a float checkpoint.")]
Artifact = Annotated[str, Argument(help="A directory that `calibrate` wrote.")]
ReferenceModel = Annotated[str | None, Option(help="The float model. Default: the one that was calibrated.")]
OutputDirectory = Annotated[Path, Option(help="The output directory. Repeat a command that stopped to resume it.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what Octavo wrote at --out earlier.")]

Revision = Annotated[str | None, Option(help="A hub model's branch, tag or commit.", rich_help_panel=MODEL_PANEL)]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.", rich_help_panel=MODEL_PANEL)
]
Dtype = Annotated[
    str | None, Option(help="float32 (default on a CPU) or bfloat16 (on a GPU).", rich_help_panel=MODEL_PANEL)
]
Qlevel = Annotated[
    int | None,
    Option(
        help="1: transformed float, 2: fake quantization, 3: integer operators, 4: fused kernels. "
        f"Default: {defaults.QLEVEL}.",
        rich_help_panel=MODEL_PANEL,
    ),
]
KvFormat = Annotated[
    str | None, Option(help="KV cache format: int8, fp8 or float. Default: the recipe's.", rich_help_panel=MODEL_PANEL)
]
Compile = Annotated[
    bool | None,
    Option(
        help="Compile an INT8 model for the CPU with Inductor. Default: from 50 million parameters.",
        rich_help_panel=MODEL_PANEL,
    ),
]
Tokenizer = Annotated[
    str | None, Option(help="A tokenizer to use in place of the model's.", rich_help_panel=MODEL_PANEL)
]

Benchmark = Annotated[
    str | None,
    Option(help=f"{BENCHMARK_NAMES}. Default: by the model and the data.", rich_help_panel=DATA_PANEL),
]
Data = Annotated[
    str | None,
    Option(help="A file, a hub dataset or `sample`. Default: the benchmark's dataset.", rich_help_panel=DATA_PANEL),
]
TextData = Annotated[str, Option(help="A file, a hub dataset or `sample`.", rich_help_panel=DATA_PANEL)]
Window = Annotated[int, Option(help="Sequence length, in tokens.", rich_help_panel=DATA_PANEL)]
Samples = Annotated[int | None, Option(help="Use only the first N rows.", rich_help_panel=DATA_PANEL)]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="FIELD=NAME", help="Map a field to a column: input=body.", rich_help_panel=DATA_PANEL),
]
HeldOutData = Annotated[
    str | None, Option(help="Data that calibration did not use. Default: `sample`.", rich_help_panel=DATA_PANEL)
]
HeldOutSamples = Annotated[
    int, Option(help="Number of held-out samples, each of up to 256 tokens.", rich_help_panel=DATA_PANEL)
]

Recipe = Annotated[
    str, Option(help=f"A YAML file, or one of: {', '.join(RECIPE_NAMES)}.", rich_help_panel=CALIBRATION_PANEL)
]
Calibration = Annotated[
    str | None, Option(help="Calibration data: a file, a hub dataset or `sample`.", rich_help_panel=CALIBRATION_PANEL)
]
CalibrationSamples = Annotated[
    int | None,
    Option(
        help=f"Number of calibration samples. Default: {defaults.CALIBRATION_SAMPLES}, or all of --calibration-ids.",
        rich_help_panel=CALIBRATION_PANEL,
    ),
]
CalibrationIds = Annotated[
    Path | None, Option(help="A list of row ids, such as MLPerf's calibration list.", rich_help_panel=CALIBRATION_PANEL)
]
MaxLength = Annotated[
    int, Option(help="Truncate each calibration sample to N tokens.", rich_help_panel=CALIBRATION_PANEL)
]

UserConf = Annotated[Path | None, Option(help="LoadGen settings in a user.conf file.", rich_help_panel=LOADGEN_PANEL)]
Duration = Annotated[
    float | None,
    Option(help="Minimum duration of a performance run, in seconds. Default: 600.", rich_help_panel=LOADGEN_PANEL),
]
TargetQps = Annotated[
    float | None, Option(help="Target queries per second. Default: measured.", rich_help_panel=LOADGEN_PANEL)
]

MaxNewTokens = Annotated[
    int | None, Option(help="Maximum output length. Default: the benchmark's.", rich_help_panel=ENGINE_PANEL)
]
Cache = Annotated[str, Option(help="KV cache layout: paged or preallocated.", rich_help_panel=ENGINE_PANEL)]
CacheTokens = Annotated[
    int | None, Option(help="KV cache capacity, in tokens. Default: what fits.", rich_help_panel=ENGINE_PANEL)
]
Sequences = Annotated[int | None, Option(help="Maximum number of running requests.", rich_help_panel=ENGINE_PANEL)]
StepTokens = Annotated[int | None, Option(help="Maximum number of tokens per step.", rich_help_panel=ENGINE_PANEL)]
