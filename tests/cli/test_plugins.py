"""Commands that arrive through entry points, and the public API that they use."""

import sys
from pathlib import Path

import pytest

from gluon_mp import commands
from gluon_mp._cli.main import main

PLUGIN = """
from gluon_mp.commands import Command, InputError
GREET = Command("greeting_plugin", "say hello")
def main(argv):
    if not argv:
        raise InputError("give a name")
    print("hello", *argv)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def with_source(source):
        (tmp_path / "greeting_plugin.py").write_text(source)
        (info := tmp_path / "greeting-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: greeting\nVersion: 1")
        (info / "entry_points.txt").write_text("[gluon_mp.commands]\ngreet = greeting_plugin:GREET")
        monkeypatch.syspath_prepend(tmp_path)

    yield with_source
    sys.modules.pop("greeting_plugin", None)


def test_another_package_adds_a_command_as_the_recipes_do(install, capsys):
    install(PLUGIN)
    main(["greet", "you"])
    assert capsys.readouterr().out == "hello you\n"
    with pytest.raises(SystemExit, match="error: give a name"):
        main(["greet"])
    with pytest.raises(SystemExit):
        main(["--help"])
    listing = capsys.readouterr().out
    assert "greet     say hello" in listing and "classify  train or fine-tune" in listing


def test_a_broken_plugin_does_not_stop_a_built_in_command(install, capsys):
    install("raise ImportError")
    main(["info"])
    assert "MXNet" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["classify", "segment", "predict", "export run -o model"])
def test_without_the_extra_a_command_says_what_to_install(monkeypatch, tmp_path, line):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in sys.modules if name.startswith("gluon_mp_examples")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "cv2", None)
    before = set(sys.modules)
    try:
        with pytest.raises(SystemExit, match=r"cv2.*\[examples\] extra"):
            main(line.split())
    finally:
        for name in set(sys.modules) - before:
            if name.startswith("gluon_mp_examples"):
                del sys.modules[name]


def test_the_manual_has_every_public_name():
    text = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert [name for name in commands.__all__ if f"`{name}" not in text] == []
