import pytest

from h3_core import H3, cli


@pytest.fixture
def command(pools, monkeypatch, capsys):
    """Runs `h3-pool` in this process, on the warm pool of one worker. Returns its exit code, output and errors."""

    def run(*words):
        with monkeypatch.context() as patch:
            patch.setattr("h3_core.pipeline.Pool", lambda *arguments: pools(1))
            patch.setattr(H3, "close", lambda h3: None)
            code = cli.main([str(word) for word in words])
        return code, *capsys.readouterr()

    return run
