import shlex
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from click.testing import CliRunner


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """Each test works in its own copy of what the release wrote."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("118dd65"), tmp_path / "work"))


@pytest.fixture
def shell():
    """Runs one `qopt ...` line through the installed entry point, and returns its stdout."""
    main = entry_points(group="console_scripts")["qopt"].load()

    def run(line, statuses=(0,)):
        done = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
        assert done.exit_code in statuses, f"{line}\n{done.output}"
        return done.stdout

    return run
