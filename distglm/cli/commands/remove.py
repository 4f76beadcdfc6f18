"""Write the data with the effects of nuisance terms removed, as a store that fit takes.

Example: distglm remove cohort.zarr "y ~ group + age + site" --terms age site --out adjusted.zarr
"""

import argparse

from distglm.cli.analysis import add_model_arguments, get_fit
from distglm.cli.options import cluster
from distglm.storage.addresses import public_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--terms", nargs="+", required=True, metavar="TERM", help="the terms to remove")
    parser.add_argument("--out", required=True, metavar="STORE", help="the Zarr store to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing store")


def run(args: argparse.Namespace) -> None:
    import distglm as dg
    from distglm.kernels.status import Status
    from distglm.model.analyses.removal import chosen_terms

    with cluster(args):
        fit = get_fit(args, lambda design, _: chosen_terms(args.terms, design))
        adjusted = fit.remove(args.terms)
        dg.save(adjusted, args.out, overwrite=args.overwrite)
    print(f"Removed {adjusted.attrs['hypothesis']}; saved to {public_address(args.out)}")
    for name in fit.specification.design.formula.outcomes:
        if failed := int((adjusted[f"{name}_status"] > Status.MASKED).sum()):
            print(f"{failed} outcomes of {name} could not be adjusted and are NaN; see {name}_status")
