"""The manual's code runs, its commands exist, and its links lead somewhere."""

import argparse
import re
import shlex
from pathlib import Path

import pytest

from arrayattn._cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MAKE_TARGET = re.compile(r"(?:^|`)make ([\w-]+)", re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


def pages_with(pattern):
    pages = [page for page in PAGES if pattern.search(page.read_text("utf-8"))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


# tests/training runs the training pages, which need data files.
WITH_CODE = [page for page in PAGES if blocks(page, "python") and "training" not in page.name]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page, "python"))
    for package in {"torch", "jax", "transformers"} & set(re.findall(r"\w+", code)):
        pytest.importorskip(package)
    if "plots" in code:
        pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(code, page.name, "exec"), {})
    except OSError as error:
        if "from_pretrained" not in code:
            raise
        pytest.skip(f"the model is not cached and cannot be downloaded: {error}")


class Parsed(Exception):
    pass


def test_commands_parse(monkeypatch):
    pytest.importorskip("arrayattn.training")
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, arguments):
        raise Parsed(parse(parser, arguments))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    script = "".join(block for page in PAGES for block in blocks(page, "sh"))
    script += (ROOT / "examples/experiments/papers.sh").read_text("utf-8")
    commands = re.findall(r"^ *arrayattn ([^|>\n]*)", script.replace("\\\n", " "), re.MULTILINE)
    assert commands
    for command in commands:
        with pytest.raises(Parsed):
            main(shlex.split(command, comments=True))


@pages_with(MAKE_TARGET)
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert set(MAKE_TARGET.findall(page.read_text("utf-8"))) <= set(targets)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages_with(LINK)
def test_links_resolve(page):
    for name, anchor in LINK.findall(page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
