import sys
from typing import NamedTuple

import pytest

from octavo.cli import main


class CommandOutput(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["octavo", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandOutput(exit_info.value.code, *capsys.readouterr())

    return run
