import pytest
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import Callback


def test_the_parser_of_lightning_cli_sees_the_options_and_their_types():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callback", type=Callback)
    given = ["--callback=relume.lightning.CheckpointCallback", "--callback.directory=runs/demo"]
    found = parser.parse_args([*given, "--callback.every=10min", "--callback.keep=3"]).callback.init_args
    assert (found.every, found.keep, found.background) == ("10min", 3, True)
    with pytest.raises(ArgumentError, match="keep"):
        parser.parse_args([*given, "--callback.keep=many"])
