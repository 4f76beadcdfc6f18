"""The tutorial prints what it shows, and the manual is complete and its links are whole."""

import pkgutil
import re
import tomllib

import pytest

import distglm as dg
from distglm.cli import commands
from tests.manual.examples import PAGES, ROOT, run_page

FOR_ANALYSES = {"features", "gather", "inputs", "per_observation", "require"}  # how our own modules use a Fit


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def named(name, pattern):
    return set(re.findall(pattern, prose(PAGES[name])))


def test_the_tutorial_prints_what_it_shows(reference, tmp_path, monkeypatch):
    (tmp_path / "emotion").symlink_to(reference / "images" / "wager2008_emotion")
    monkeypatch.chdir(tmp_path)
    run_page("tutorial")
    for written in ("report.html", "mean.png", "maps/contrast-Intercept_stat-t_statmap.nii.gz"):
        assert (tmp_path / written).exists()


def test_the_interface_lists_exactly_what_is_public():
    assert named("interface", r"`dg\.(\w+)`") == set(dg.__all__)
    assert named("interface", r"`fit\.(\w+)`") == {n for n in dir(dg.Fit) if n[0] != "_"} - FOR_ANALYSES
    modules = pkgutil.iter_modules(commands.__path__)
    assert named("interface", r"`distglm ([\w-]+)`") == {each.name.replace("_", "-") for each in modules}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert named("interface", r"`(\w+)`") >= set(extras)
    assert named("report", r"`(\w+)[(`]") >= set(dg.plot.__all__)


def test_the_readme_lists_every_page():
    assert named("README", r"\(docs/([\w-]+)\.md\)") == set(PAGES) - {"README"}


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                path
            )
