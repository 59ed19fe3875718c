"""Runs the manual's Python blocks and its commands, and checks its links, names and flags."""

import argparse
import importlib
import pkgutil
import re
import shlex
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

import gluon_mp
from gluon_mp import amp
from gluon_mp._cli import check
from gluon_mp._cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FLAG = r"(?<![\w-])--[a-z][\w-]*"
COMMANDS = ["run", "info", "check", "export", "classify", "segment", "predict"]
SCRIPTS = [
    "imagenet/train_imagenet",
    "segmentation/train",
    "segmentation/test",
    "detection/train",
    "dcgan/train",
    "translation/train",
]
#: Flags of pip, and the like, that the manual's text mentions.
OTHER_PROGRAMS_FLAGS = {"--no-deps", "--cpus-per-task", "--preload"}
#: An entry point group, two file formats, and Apex's names in the migration guide.
NOT_NAMES = {"gluon_mp.loaders", "gluon_mp.checkpoint", "gluon_mp.states"} | {
    f"amp.{name}" for name in ("initialize", "master_params", "disable_casts", "state_dict")
}


def blocks_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands_of(page):
    """The words of each line in a page's shell blocks that starts a command or a script of ours."""
    for line in "".join(blocks_of(page, "sh")).replace("\\\n", " ").splitlines():
        if found := re.match(r"\s*(?:\w+=\S+ )*((gluon-mp|python examples/)[^>&]*)", line):
            yield shlex.split(found[1], comments=True)


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """A current folder with the files that the manual's examples take as given."""
    monkeypatch.chdir(tmp_path)
    net = nn.HybridSequential()
    net.add(nn.Conv2D(8, 4, 4), nn.GlobalAvgPool2D(), nn.Dense(3))
    net.initialize(mx.init.Constant(0.125))
    net.hybridize()
    photos = np.random.default_rng(0).random((2, 3, 224, 224), np.float32)
    net(mx.nd.array(photos))
    net.export("model")
    np.save("photos.npy", photos)


@pytest.mark.filterwarnings("ignore:gluon_mp", "ignore:Cannot decide type")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p)], ids=lambda page: page.name)
def test_snippets_run(page, users_files):
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        exec(compile(block, str(page), "exec"), namespace)
    assert "gluon_mp" in namespace or "amp" in namespace
    namespace.clear()


class Parsed(BaseException):
    """Ends a command once its arguments have been accepted."""


@pytest.mark.parametrize("page", [p for p in PAGES if any(commands_of(p))], ids=lambda p: p.name)
def test_commands_run_on_a_saved_model_and_the_rest_are_accepted(page, users_files, monkeypatch):
    def parse_only(parser, *args, parse=argparse.ArgumentParser.parse_args):
        options = parse(parser, *args)
        if parser.prog == "gluon-mp":  # this one only picks the subcommand
            return options
        raise Parsed

    def in_this_process(args, init):
        try:
            return check._measure(args, init, 0)
        finally:
            amp.reset()

    monkeypatch.setattr(check, "_in_new_process", in_this_process)
    for program, *words in commands_of(page):
        if "model-symbol.json" in words:
            main(words)
            continue
        start = main if program == "gluon-mp" else main_of(words.pop(0))
        with monkeypatch.context() as patch, pytest.raises(Parsed):
            patch.setattr(argparse.ArgumentParser, "parse_args", parse_only)
            start(words)


def main_of(script):
    name = script.removeprefix("examples/").removesuffix(".py").replace("/", ".")
    return importlib.import_module(f"gluon_mp_examples.{name}").main


def anchors_of(page):
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in [*gluon_mp.__all__, *amp.__all__] if name not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_name_that_the_manual_shows_exists(page):
    names = re.findall(r"(?<![\w./-])(?:gluon_mp|amp)(?:\.[A-Za-z]\w*)+", page.read_text())
    for name in set(names) - NOT_NAMES:
        pkgutil.resolve_name(name if name.startswith("gluon_mp") else f"gluon_mp.{name}")


def test_every_flag_that_the_text_mentions_exists(capsys):
    def flags_of(start, *words):
        with pytest.raises(SystemExit):
            start([*words, "--help"])
        return set(re.findall(FLAG, capsys.readouterr().out))

    known = {f"gluon-mp {name}": flags_of(main, name) for name in COMMANDS}
    for script in SCRIPTS:
        known[f"examples/{script}.py"] = flags_of(main_of(script))
    anywhere = set().union(*known.values(), OTHER_PROGRAMS_FLAGS)
    for script in [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("tests/fuzz/*.py")]:
        anywhere.update(re.findall(FLAG, script.read_text()))
    unknown = []
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for command, flags in known.items():
            for words in re.findall(rf"`(?:python )?{command}( [^`]*)`", text):
                # What follows the script of `run` belongs to that program.
                own = words.split(".py ")[0] if command.endswith(" run") else words
                unknown += [(command, x) for x in re.findall(FLAG, own) if x not in flags]
        quoted = " ".join(re.findall(r"(?<=[\s(|])`(--[^`]*)`", text))
        unknown += [(page.name, x) for x in re.findall(FLAG, quoted) if x not in anywhere]
    assert unknown == []
