"""What the page says, read back from its HTML."""

import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from zarr.storage import LocalStore

import distglm as dg
from distglm.cli import main
from distglm.geometry import Volume, with_geometry
from distglm.kernels.status import Status
from distglm.model.persistence import save_analysis
from distglm.reporting.canvas import Figure
from distglm.reporting.methods import methods
from distglm.reporting.overview import Overview
from tests.support import CountingStore, cohort, frame_of, small_blocks


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.pieces, self.rows = [], [], []
        self.feed(html if isinstance(html, str) else html.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.pieces).split())
        self.figures = [attrs["alt"] for tag, attrs in self.tags if tag == "img"]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        self.pieces.append(data)
        if self.tags and self.tags[-1][0] in ("td", "th") and data.strip():
            self.rows[-1].append(data)


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built but not rasterised, which takes most of a report's time."""
    monkeypatch.setattr(Figure, "png", lambda self: b"")


@pytest.fixture
def page(tmp_path, unrendered):
    return lambda results, **options: Page(dg.report(results, tmp_path / "r.html", overwrite=True, **options))


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dg.save(cohort(40, (5, 6)).chunk(u=2), "data.zarr")
    assert (
        main(
            [
                "fit",
                "data.zarr",
                "y ~ age + site",
                "--test=age",
                "--test=site",
                "--correct=fdr",
                "--out=results.zarr",
            ]
        )
        == 0
    )


def small_volume():
    data = cohort(30, (120,)).rename(u="voxel")
    return with_geometry(data, Volume(shape=(4, 5, 6), index=np.arange(120), affine=np.diag([2.0, 3, 4, 1])))


def test_the_command_reports_the_stores_numbers_in_one_file(stores, tmp_path):
    assert main(["report", "results.zarr"]) == 0
    page, result = Page(tmp_path / "results.html"), dg.load("results.zarr").compute()
    assert f"{int((result['p_adj'] <= 0.05).sum())} of 30 outcomes with corrected p ≤ 0.05" in page.text
    best = result.isel(result["p"].argmin(...))
    top = dict(zip(*page.rows[:2], strict=True))
    assert (int(top["u"]), int(top["v"])) == (best["u"], best["v"])
    for column, name in (("effect", "effect"), ("t", "stat"), ("p_adj", "p_adj")):
        assert float(top[column]) == pytest.approx(float(best[name]), rel=5e-3)
    assert {"Map", "QQ plot", "Volcano plot", "Strongest outcome", "Design", "Outlying observations"} <= set(
        page.figures
    )
    links = [attrs[key] for _, attrs in page.tags for key in ("src", "href") if key in attrs]
    assert all(link.startswith(("data:image/png;base64,iVBOR", "#")) for link in links)
    assert {link[1:] for link in links if link[0] == "#"} <= {attrs.get("id") for _, attrs in page.tags}


def test_it_says_what_it_left_out_when_the_data_are_gone_or_changed(stores, page):
    whole = page("results.zarr")
    assert "leaves out" not in whole.text
    shutil.move("data.zarr", "moved.zarr")
    alone = page("results.zarr")
    assert "leaves out the figures of the design" in alone.text
    assert alone.rows == whole.rows and "Map" in alone.figures and "Design" not in alone.figures
    assert page("results.zarr", data="moved.zarr").figures == whole.figures
    dg.save(cohort(40, (5, 6), seed=1), "data.zarr")
    assert "Strongest outcome" not in page("results.zarr").figures
    with pytest.raises(dg.DistGLMError, match="not those that were fitted"):
        page("results.zarr", data="data.zarr")


def test_it_reads_little_of_a_large_store(tmp_path, page, monkeypatch):
    monkeypatch.setattr("distglm.reporting.excerpt._SAMPLE_OUTCOMES", 16)
    monkeypatch.setattr("distglm.reporting.excerpt._RUNS", 2)
    dg.save(cohort(20, (10_000,)).chunk(u=100), tmp_path / "data.zarr")
    assert (
        main(["fit", str(tmp_path / "data.zarr"), "y ~ age", "--test=age", f"--out={tmp_path}/r.zarr"]) == 0
    )
    store = CountingStore(LocalStore(tmp_path / "data.zarr", read_only=True))
    with small_blocks("64 KiB"):
        assert "a sample of 16 outcomes" in page(tmp_path / "r.zarr", data=store).text
    assert 0 < len(store.chunk_reads("y")) < 60


def test_what_was_dropped_is_counted_with_its_cause(page):
    data = cohort(30, (8,))
    data["age"][:2], data["w"][1:4] = np.nan, 0
    data["y"][:, 1], data["y"][:, 2], data["y"][10:15, 3] = 1.0, np.nan, np.nan
    fit = dg.fit("y ~ age", data, weights="w", mask=data["u"] > 0)
    text = page(fit.test("age"), fit=fit).text
    for line in (
        "2 observations age is missing",
        "3 observations w is missing or zero",
        "4 observations in all",
        "1 outcome outside the mask",
        "1 outcome the same value",
        "1 outcome no observed values",
        "the fewest left is 21",
        "to 26 observations at each of 7 outcomes inside the mask by weighted least squares",
        "of 5 outcomes with uncorrected p",
    ):
        assert line in text


def test_the_methods_follow_what_ran():
    data = cohort(30, (4,))

    def paragraph(correction=None, alternative="two-sided", **options):
        fit = dg.fit("y ~ age + site", data, **options)
        result = fit.test("age", alternative)
        return methods(Overview.of(fit), [dg.correct(result, correction) if correction else result], None)

    plain, holm = paragraph(), paragraph("holm", "less")
    assert "ordinary least squares" in plain and "two-sided t test" in plain and "not corrected" in plain
    assert "Holm" in holm and "one-sided (less)" in holm and "not corrected" not in holm
    robust, textbook = (
        paragraph(robust="bisquare"),
        paragraph(robust=dg.Robust("huber", leverage=False, calibrate=False)),
    )
    assert "bisquare weights (tuning constant 4.685)" in robust and "calibrated by simulating" in robust
    assert "Huber's weights (tuning constant 1.345)" in textbook and "without adjustment" in textbook
    assert "simulating" not in textbook + plain


@pytest.mark.parametrize(
    ("formula", "options", "said"),
    [
        ("y ~ age", {"vcov": "HC3"}, "heteroscedasticity-consistent (HC3)"),
        ("y ~ age", {"cluster": "family"}, "(CR2), with family as the clusters, and Satterthwaite's"),
        ("y ~ age + sex", {"absorb": "family"}, "Fixed effects of family were absorbed"),
        ("y ~ age + gm", {}, "its own values of gm"),
        (
            "y ~ age",
            {"weights": "1 / gm"},
            "weighted least squares. Each outcome had its own weights, 1 / gm",
        ),
    ],
)
def test_special_fits_are_described_and_drawn_from_a_store(tmp_path, page, formula, options, said):
    data = cohort(40, (5,))
    data = data.assign(
        family=("obs", [f"f{k // 4}" for k in range(40)]), gm=1 + cohort(40, (5,), seed=1)["y"] ** 2
    )
    dg.save(data, tmp_path / "data.zarr")
    fit = dg.fit(formula, tmp_path / "data.zarr", **options)
    save_analysis(fit, [fit.test("age")], tmp_path / "results.zarr")
    shown = page(tmp_path / "results.zarr")
    assert said in shown.text
    assert {"Strongest outcome", "Design", "Outlying observations"} <= set(shown.figures)


def test_moderation_is_described_once_and_never_left_unsaid(page):
    fit = dg.fit("y ~ age + site", cohort(20, (30,)))
    moderated = fit.moderate()
    assert (
        methods(Overview.of(moderated), [moderated.test("age"), moderated.anova()], None).count(
            "empirical Bayes"
        )
        == 1
    )
    with pytest.raises(dg.DistGLMError, match="covers one fit"):
        page(moderated.test("age"), fit=fit)


def test_each_term_and_pair_gets_a_section(page):
    fit = dg.fit("y ~ age + site", cohort(30, (25,)))
    anova, pairs = dg.correct(fit.anova(), "fdr"), fit.pairwise("site")
    shown = page([anova, pairs, fit.means("site")], fit=fit)
    for term in ("age", "site"):
        assert (
            f"{term} Type II ANOVA {int((anova['p_adj'].sel(term=term) <= 0.05).sum())} of 25" in shown.text
        )
    assert f"C - A Tukey-Kramer {int((pairs['p'].sel(pair='C - A') <= 0.05).sum())} of 25" in shown.text
    assert (shown.figures.count("Every outcome"), shown.figures.count("P-values")) == (5, 2)
    assert anova.attrs["methods"] in shown.text and pairs.attrs["methods"] in shown.text


def test_many_families_are_all_counted_and_the_strongest_drawn(page):
    p = np.full((12, 3), 0.5)
    p[11] = 0.001
    shown = page(xr.Dataset({"p": (("term", "k"), p)}, {"term": [f"t{k}" for k in range(12)]}))
    assert ["t11", "3", "3"] in shown.rows and ["t10", "3", "0"] in shown.rows
    assert len(shown.figures) == 8 and "t11 3 of 3 outcomes" in shown.text


def test_permutation_results_show_their_null_and_their_clusters(page):
    data = small_volume()
    data["y"][:, [37, 38]] += 0.3 * data["age"]
    fit = dg.fit("y ~ age + sex + site", data)
    result = fit.permute("age", n=50, statistic="cluster_mass")
    atlas = xr.DataArray(1 + (np.arange(120) >= 30), {"voxel": data["voxel"]})
    shown = page(result, fit=fit, atlas=atlas, labels={1: "rim", 2: "core"})
    assert "Permutation null" in shown.figures and result.attrs["methods"] in shown.text
    peak = max(
        (dict(zip(shown.rows[0], row, strict=False)) for row in shown.rows[1:] if "core" in row),
        key=lambda row: float(row["t"]),
    )
    assert (peak["x_mm"], peak["y_mm"], peak["region"]) == ("2", "3", "core")


def test_one_outcome_gets_its_coefficient_table_in_the_report_and_the_notebook(page):
    frame = frame_of(cohort(), u=0)
    fit, oracle = dg.fit("y ~ age + sex", frame), smf.ols("y ~ age + sex", frame).fit()
    for shown in (page(fit), page([fit.test("age"), fit.anova()], fit=fit), Page(fit._repr_html_())):
        row = next(row for row in shown.rows if row[0] == "sex[T.M]")
        expected = [each["sex[T.M]"] for each in (oracle.params, oracle.bse, oracle.tvalues, oracle.pvalues)]
        assert [float(row[k]) for k in (1, 2, 5, 7)] == pytest.approx(expected, rel=5e-3)


def test_nothing_to_test_is_said_and_does_not_fail(page):
    data = cohort(20, (3,))
    data["y"][:] = np.nan
    fit = dg.fit("y ~ age", data)
    assert "no outcome could be tested" in page(fit.test("age"), fit=fit).text
    assert "3 outcomes no observed values" in Page(fit._repr_html_()).text


def test_users_text_stays_text(tmp_path):
    odd = "<script>x</script>$\\y$"
    data = cohort(30, (2,)).assign_coords(u=[odd, "b"], obs=[f"{odd}{k}" for k in range(30)])
    data["site"] = data["site"].where(data["site"] != "B", odd)
    fit = dg.fit("y ~ site", data)
    for shown in (
        Page(dg.report(fit.test("site"), tmp_path / "r.html", fit=fit, title=odd)),
        Page(fit._repr_html_()),
    ):
        assert odd in shown.text
        assert "script" not in {tag for tag, _ in shown.tags}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["results.zarr", "--out", "taken.html"], "already exists"),
        (["results.zarr", "--out", "data.zarr/zarr.json", "--overwrite"], "ends in .html"),
        (["data.zarr"], "no results to report on"),
        (["results.zarr", "--alpha", "5"], "between 0 and 1"),
        (["results.zarr", "--background", "mni"], "in a volume"),
        (["results.zarr", "--atlas", "absent.nii"], "absent.nii is missing"),
    ],
)
def test_refusals_write_nothing(stores, tmp_path, capsys, arguments, cause):
    (tmp_path / "taken.html").write_text("mine")
    assert main(["report", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.glob("*.html")] == ["mine"]


def test_the_demo_ends_with_a_report_without_nilearn(tmp_path):
    code = "import sys; sys.modules['nilearn'] = None; from distglm.cli import entry; entry()"
    run = subprocess.run(
        [sys.executable, "-c", code, "demo", "--out", tmp_path], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.endswith("report.html\n")
    shown = Page(tmp_path / "report.html")
    assert shown.figures.count("Slices") == 2 and "Clusters and peaks" in shown.text


def test_a_mixed_models_failures_are_not_blamed_on_robust_regression(page):
    data = cohort(30, (3,))
    data["y"][:, 0] = (data["site"] == "A") + 0.1 * data["age"]
    fit = dg.fit("y ~ age + (1 | site)", data)
    assert fit.status[0] == Status.ZERO_SCALE
    text = page(fit.test("age"), fit=fit).text
    assert "1 with an error scale of zero" in text and "robust" not in text
