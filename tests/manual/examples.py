"""Run a page's examples in order, in the current folder, as a reader would."""

import contextlib
import glob
import io
import re
import shlex
from pathlib import Path

import distglm as dg
from distglm.cli import main

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}

# What is not run: commands that fetch, install, submit or benchmark, and job files that describe a cluster.
ELSEWHERE = ("make", "source", "pip", "git", "cp", "python", "docker", "kubectl", "sbatch", "snakemake")
CLUSTER = "[cluster]"
_REMOTE = re.compile(r"(?<!memory)://|--scheduler")


def blocks(name):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(code):
    """The arguments of each `distglm` command, with unquoted wildcards expanded when its turn comes."""
    for line in code.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True)
        if program not in ELSEWHERE:
            assert program == "distglm", f"can't run: {line}"
            expanded = (sorted(glob.glob(w)) if "*" in w and f" {w} " in f"{line} " else [w] for w in words)
            yield [word for group in expanded for word in group]


def run_page(name):
    """A text block that follows an example is what it prints, with "..." for lines left out."""
    names, printed = {}, ""
    for language, code in blocks(name):
        if language == "text":
            for passage in code.split("...\n"):
                assert passage in printed, printed
        elif CLUSTER not in code:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                _run(language, code, names, PAGES[name])
            printed = output.getvalue()


def _run(language, code, names, page):
    if language == "sh":
        for arguments in commands(code):
            assert not _REMOTE.search(" ".join(arguments))
            assert main(arguments) == 0, arguments
        return
    assert not _REMOTE.search(code), "an example that runs must stay on this machine"
    if language == "python":
        exec(compile(code, f"an example in {page.name}", "exec"), names)
    else:
        assert language == "toml"
        job = Path(re.match(r"# (\S+\.toml)\n", code)[1])
        job.write_text(code)
        assert dg.run(job).action == "fitted"
