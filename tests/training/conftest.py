from unittest import mock

import pytest

from arrayattn._cli import main
from tests.training.samples import train, without_plots


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """`finished(task)` gives the folder and model of one small run that tests must not change."""
    runs = {}

    def run(task):
        if task not in runs:
            folder = tmp_path_factory.mktemp(task)
            with without_plots():
                runs[task] = folder, train(task, out=folder)
        return runs[task]

    return run


@pytest.fixture
def no_plots():
    with without_plots():
        yield


@pytest.fixture
def no_figures():
    with mock.patch("arrayattn.training._comparison.comparison_figures", return_value=[]):
        yield


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and gives its output or, if it must fail, error."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        found = main(line.split() if isinstance(line, str) else line)
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run
