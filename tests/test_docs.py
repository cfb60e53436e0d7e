"""Keeps the docs true. Run as a script, it rewrites the command reference."""

import dataclasses
import re
import shlex
import subprocess
import sys

import pytest
import typer

import tsbridge
from tests.support.harness import COMMAND, ROOT
from tsbridge.cli import app
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.keys import On

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *GUIDES]
GROUP = typer.main.get_command(app.build())


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def reference():
    text = (
        "# Commands\n\nThis is each command's `--help`. Data goes to standard output, and messages to standard error.\n"
    )
    for name in GROUP.commands:
        shown = subprocess.run([COMMAND, name, "--help"], capture_output=True, text=True, env={"COLUMNS": "80"}).stdout
        shown = re.sub(r"(\nOptions:\n)?  --help .*\n", "", shown)
        text += f"\n## {name}\n\n```text\n{shown.rstrip()}\n```\n"
    return text


def test_the_reference_has_every_command_and_option():
    sections = dict(re.findall(r"## (\S+)\n\n```text\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.DOTALL))
    assert list(sections) == list(GROUP.commands)
    for name, command in GROUP.commands.items():
        options = [word for parameter in command.params for word in parameter.opts if word.startswith("-")]
        written = " ".join(re.sub(r"-\n +", "-", sections[name]).split())
        for text in (command.help, *options, *(parameter.help for parameter in command.params)):
            assert " ".join(text.split()) in written, "run: python -m tests.test_docs"
        assert set(re.findall(r"^  (--[\w-]+)", sections[name], re.MULTILINE)) <= set(options)


def test_every_command_has_an_example_and_every_example_parses():
    examples = [
        re.search(rf"Example: .*?(tsbridge {name}\b[^)\n]*)", command.help)[1]
        for name, command in GROUP.commands.items()
    ]
    examples += [line for block in blocks("sh") for line in block.splitlines() if line.startswith("tsbridge ")]
    for example in examples:
        _, name, *arguments = shlex.split(re.split(r" > | \|\| ", example)[0], comments=True)
        assert not GROUP.commands[name].make_context(name, arguments).args, example


@pytest.mark.parametrize("block", blocks("toml"), ids=lambda block: block.split()[0])
def test_jobs_files_are_valid(rig, block):
    """The programs and files that they name need not be on this machine."""
    review = rig.api.check_text(block)
    assert [str(problem) for problem in review.problems if problem.kind != "preflight"] == []


def test_python_runs(site):
    """The guides' programs are run by test_guides.py."""
    program = "\n".join(blocks("python", [page for page in PAGES if page not in GUIDES]))
    subprocess.run([sys.executable, "-c", program], env=site.env, cwd=site.dir, check=True)
    assert site.api.output("greet") == b"hello you\n"


def test_the_backup_is_the_example_and_is_refused_and_accepted_as_shown(site):
    (backup,) = (block for block in blocks("toml") if "[jobs.backup]" in block)
    assert backup in (ROOT / "examples/backup.toml").read_text()
    (session,) = (block for block in blocks("console") if "tsbridge check" in block)
    for command, shown in re.findall(r"\$ (.*)\n((?:[^$].*\n)*)", session):
        assert (
            subprocess.run(command, shell=True, cwd=ROOT, env=site.env, capture_output=True, text=True).stderr == shown
        )


def test_every_key_and_api_name_is_documented():
    keys = Definition.declared()
    results = (tsbridge.RunInfo, tsbridge.StepInfo, tsbridge.AttemptInfo, tsbridge.Summary, tsbridge.BatchProgress)
    for page, names in (
        ("jobs", [name for name in keys if On.JOB in keys[name].on]),
        ("chains", [name for name in keys if On.STEP in keys[name].on]),
        ("python", tsbridge.__all__),
        ("python", [field.name for result in results for field in dataclasses.fields(result)]),
    ):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []


def test_every_api_name_exists():
    assert [name for name in tsbridge.__all__ if not hasattr(tsbridge, name)] == []


def test_help_has_one_short_line_for_each_command():
    lines = subprocess.run([COMMAND, "--help"], capture_output=True, text=True, env={"COLUMNS": "80"}).stdout
    for name, command in GROUP.commands.items():
        assert re.search(rf"^  {name} +{re.escape(command.short_help)}$", lines, re.MULTILINE), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path


def test_the_shell_completes_job_names(site):
    site.define("backup", "true")
    asking = {"_TSBRIDGE_COMPLETE": "complete_bash", "COMP_WORDS": "tsbridge log ba", "COMP_CWORD": "2"}
    assert site.cli(env=asking).stdout == "backup\n"


if __name__ == "__main__":
    (ROOT / "docs/commands.md").write_text(reference())
