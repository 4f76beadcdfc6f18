"""A fit's way back to its data, for the results that must read them again."""

import re
from dataclasses import dataclass

import numpy as np

from distglm.engine.least_squares import fit_least_squares
from distglm.engine.passes import Problem
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError
from distglm.kernels.solution import Solution
from distglm.model.data import ModelData, bind
from distglm.model.problem import make_problem
from distglm.model.specification import Specification
from distglm.model.variables import Data, Variables


@dataclass
class Origin:
    """`address` is the store's, if known. A loaded fit has only that, or `candidate` data, until it is checked."""

    address: str | None
    candidate: Data | None = None
    bound: tuple[ModelData, Problem] | None = None

    @classmethod
    def of(cls, data: ModelData, problem: Problem) -> "Origin":
        address = data.variables.dataset.encoding.get("source")
        if address and "://" in address:  # a password or a signature must not reach saved results
            address = re.sub(r"(?<=://)[^/@]*@|\?.*", "", address)
        return cls(address, bound=(data, problem))

    def data(self, specification: Specification, summaries: Summaries) -> tuple[ModelData, Problem]:
        if self.bound is None:
            self.bound = self._checked(specification, summaries)
        return self.bound

    def _checked(self, specification: Specification, summaries: Summaries) -> tuple[ModelData, Problem]:
        """Compare contents, by a least-squares pass: copying a store changes its dates but not its values."""
        source = self.address if self.candidate is None else self.candidate
        if source is None:
            raise DistGLMError(
                "This needs the data, and the fit was not made from a store. Use dg.load(path, data=...)."
            )
        design, grid = specification.design, specification.grid
        changed = (
            "The data given are not those"
            if self.candidate is not None
            else f"The data at {source} have changed from those"
        )
        advice = "Fit again, or pass the original data with dg.load(path, data=...)."
        try:
            data = bind(
                design.formula,
                Variables(source),
                specification.dim,
                design.weights,
                specification.cluster,
                specification.errors,
            )
            if (data.table.n_obs, data.grid.dims, data.grid.shape) != (
                specification.rows.total,
                grid.dims,
                grid.shape,
            ):
                raise DistGLMError("Their shape differs.")
            errors = specification.errors
            # Layers decide which rows count, so least squares alone could not repeat such a fit.
            refit = errors if errors is not None and errors.layers else None
            before = summaries.gather("checking the data", grid.size, _signature, refit is not None)
            mask = before.pop("fitted").reshape(grid.shape)
            problem = make_problem(
                data, design, mask, bool(specification.cluster or errors), specification.basis
            )
            again = refit.estimate(data, design, problem)[0] if refit else fit_least_squares(problem)
            now = again.gather("checking the data", grid.size, _signature, refit is not None)
        except DistGLMError as error:
            raise DistGLMError(f"{changed} that were fitted. {error} {advice}") from error
        if not all(
            np.allclose(now[name], values, rtol=1e-8, atol=0, equal_nan=True)
            for name, values in before.items()
        ):
            raise DistGLMError(f"{changed} that were fitted. {advice}")
        return data, problem


def _signature(solution: Solution, same_estimator: bool) -> dict[str, np.ndarray]:
    """Sums that change with any value of the outcome or the design."""
    spread = np.sqrt(np.abs(solution["tss"]))
    own = solution.roots["cov"] if same_estimator else solution.gram_roots
    return {
        "fitted": np.ones(len(solution), bool),
        "n": solution["n"],
        "rss": solution["rss"],
        "tss": solution["tss"],
        "above": np.abs(solution["mean"] + spread) + spread,
        "below": np.abs(solution["mean"] - spread) + spread,
        "design": np.square(own.table).sum(axis=1)[own.pattern],
    }
