"""Simulate a cohort into Zarr, analyse it, print what was found and write a report."""

import argparse
from pathlib import Path

from distglm.cli.options import add_cluster_options, cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", default="distglm-demo", metavar="FOLDER", help="default: distglm-demo")
    parser.add_argument("--overwrite", action="store_true", help="replace the files of an earlier demo")
    add_cluster_options(parser)


def run(args: argparse.Namespace) -> None:
    import distglm as dg
    from distglm.cli.printing import ALPHA, describe_test
    from distglm.model.persistence import save_analysis
    from distglm.reporting.page import check_page
    from distglm.simulation import simulate_cohort
    from distglm.storage.addresses import child, is_url, public_address
    from distglm.storage.writing import check_target

    cohort_path, results_path, report_path = (
        child(args.out, name) if is_url(args.out) else Path(args.out, name)
        for name in ("cohort.zarr", "results.zarr", "report.html")
    )
    check_target(results_path, args.overwrite)
    page = (
        public_address(report_path)
        if is_url(args.out)
        else check_page(report_path, args.overwrite).resolve().as_uri()
    )
    with cluster(args):
        print(f"Simulating a cohort into {public_address(cohort_path)}", flush=True)
        dg.save(simulate_cohort(), cohort_path, overwrite=args.overwrite)
        cohort = dg.open(cohort_path)
        print("Fitting (a first run also compiles the kernels)\n", flush=True)
        fit = dg.fit("gm ~ age + sex + site", cohort, mask="brain", robust="bisquare")
        age, sex = (dg.correct(fit.test(term), "fdr") for term in ("age", "sex"))
        save_analysis(fit, [age, sex], results_path, overwrite=args.overwrite)
        found, truth = age["p_adj"] <= ALPHA, cohort["true_effect"].compute()
        print(fit.summary(), describe_test(age), describe_test(sex), sep="\n\n")
        dg.report([age, sex], report_path, fit=fit, title="Simulated cohort", overwrite=args.overwrite)
    print(
        f"\nThe simulation put an age effect in {int(truth.sum())} voxels: "
        f"{int((found & truth).sum())} were found, with {int((found & ~truth).sum())} false discoveries. "
        f"It has no sex effect.\nIt corrupted the scan of {cohort.attrs['bad_scan']}; "
        f"the lowest mean weight is that of {fit.mean_weight.idxmin().item()}.\n"
        f"Saved to {public_address(results_path)}\nOpen the report in a browser: {page}"
    )
