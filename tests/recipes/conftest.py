import pytest

from tests.recipes.folders import gradtight


@pytest.fixture
def refusal(capsys):
    """The one line with which a command is refused."""

    def refusal(*arguments):
        capsys.readouterr()
        assert gradtight(*arguments) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal
