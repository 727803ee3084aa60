"""The docs cannot go stale unnoticed."""

import ast
import json
import re
import shlex
from pathlib import Path

import click
import pytest

from _pawl_core.config import load_config
from pawl_cli._main import main
from scripts import references

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", PAGES[page])


def test_the_references_are_current():
    assert references.pages().items() <= PAGES.items(), "run `python -m scripts.references`"


@each_page
def test_examples_parse_and_their_settings_load(page, tmp_path):
    for example in blocks(page, "toml"):
        (tmp_path / "pawl.toml").write_text(example)
        load_config(tmp_path / "pawl.toml")
    list(map(json.loads, blocks(page, "json") + "".join(blocks(page, "jsonl")).splitlines()))
    imports = [node for each in blocks(page, "python") for node in ast.parse(each).body]
    exec(ast.unparse([node for node in imports if getattr(node, "module", "").startswith("pawl_")]), {})


@each_page
def test_commands_in_examples_are_accepted(page):
    examples = "".join(blocks(page, "sh")) + "".join(re.findall(r"(?s)Examples:\n(.*?)```", PAGES[page]))
    for line in re.findall(r"(?m)^ *(?:pawl|\./run) (?!test)(.*)", examples):
        command, words = main, shlex.split(line, comments=True)
        while words and words[0] in getattr(command, "commands", {}):
            command = command.commands[words.pop(0)]
        assert command is not main, line
        command.make_context(line, words)


@each_page
def test_commands_and_options_in_the_text_exist(page):
    for name, rest in re.findall(r"`(?:pawl|\./run) (?!test|ARGS)([\w-]+)([^`]*)`", prose(page)):
        commands = [main.commands[name], *getattr(main.commands[name], "commands", {}).values()]
        options = {opt for each in commands for param in each.get_params(click.Context(each)) for opt in param.opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= options, name


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", prose(target)) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
            anchor
        )


def test_the_folder_table_names_files_that_exist():
    rows = re.findall(r"(?m)^\| `(\w+)/` \|.*\| `([\w./]+)` \|$", PAGES[ROOT / "docs/architecture.md"])
    assert sorted(folder for folder, _ in rows) == sorted(
        path.parents[1].name for path in ROOT.glob("*/*pawl_*/__init__.py")
    )
    assert [row for row in rows if not any((ROOT / row[0]).glob(f"*pawl_{row[0]}/{row[1]}"))] == []


@each_page
def test_the_source_files_in_the_text_exist(page):
    paths = re.findall(r"(?<!Write )`((?:tests|\w+/_?pawl_\w+)/[\w./]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_routes_in_the_text_exist(pawl):
    routes = set(re.findall(r"`(GET|POST|DELETE) (/[^`?…]*)", "".join(map(prose, PAGES))))
    assert len(routes) > 30
    for method, path in sorted(routes):
        said = pawl.http.request(method, re.sub(r"\{\w+\}", "x", path)).text
        assert not re.search("Not Found|Method Not Allowed", said), path


def test_the_readmes_client_code_runs(pawl, capsys):
    exec(blocks(ROOT / "README.md", "python")[0].replace("http://127.0.0.1:8400", pawl.url), {})
    assert (capsys.readouterr().out, pawl.only_record()["feedback"][0]["rating"]) == ("Done.\n", "up")
