"""The command line, run in the test's own process and folder."""

import logging
import sys

import pytest
from PIL import Image

from attn_vlad.cli import main


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "lastResort", logging.lastResort)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["attn-vlad", *(command.split() if isinstance(command, str) else command)])
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr()
        assert (stopped.value.code or 0) == status, output.err
        return output

    return run
