"""The Typer application, and what every command does with its result."""

import contextlib
import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typer import Exit, Option, Typer

import octavo
from octavo.cli.output import Result, print_fields

EXIT_FAILED_CHECK = 1
JSON_PARAMETER = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, Option("--json", help="Print the result as one JSON object.")],
)

Command = Callable[..., Result]

app = Typer(help=octavo.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"octavo {octavo.__version__}")
        raise Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def register_command(panel: str, print_result: Callable[[Result], None] = print_fields) -> Callable[[Command], Command]:
    """Register a function that returns a result as a command, adding `--json`, printing and the exit status."""

    def register(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(*, as_json: bool, **options: Any) -> None:
            with contextlib.redirect_stdout(sys.stderr):  # standard output holds only the result
                result = command(**options)
            is_first_rank = os.environ.get("RANK", "0") == "0"
            if is_first_rank and as_json:
                print(json.dumps(result))
            elif is_first_rank:
                print_result(result)
            if has_failed(result):
                raise Exit(EXIT_FAILED_CHECK)

        signature = inspect.signature(command)
        parameters = [*signature.parameters.values(), JSON_PARAMETER]
        vars(run_command)["__signature__"] = signature.replace(parameters=parameters)
        app.command(rich_help_panel=panel)(run_command)
        return command

    return register


def has_failed(result: Result) -> bool:
    return result.get("verdict") == "fail" or result.get("valid") is False or result.get("passed") is False
