import pytest
from click.testing import CliRunner

from pawl_cli._main import main


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*words, typed=None, fails=False):
        # With colour, so that click strips no escapes on the command's behalf.
        result = CliRunner().invoke(main, words, input=typed, catch_exceptions=False, color=True)
        assert bool(result.exit_code) == fails, result.output
        return result

    return command
