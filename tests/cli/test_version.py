from importlib.metadata import version

import pytest

from gpumuster.cli.main import main


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"muster {version('gpumuster')}\n")
