"""A fit's way back to its data, for the results that must read them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store

from distglm.engine.least_squares import fit_least_squares
from distglm.engine.passes import Problem
from distglm.engine.source import Source
from distglm.engine.summaries import Summaries, select
from distglm.errors import DistGLMError
from distglm.kernels.solution import Solution
from distglm.model.data import ModelData, bind
from distglm.model.growth.pieces import Piece, joined
from distglm.model.problem import make_problem
from distglm.model.specification import Specification
from distglm.storage import identity
from distglm.storage.addresses import public_address


@dataclass
class Origin:
    """`address` is the store's, if known, and `snapshot` its identity when a fit that can grow was made.

    A loaded, updated or merged fit has only that, or `candidate` data in one or more pieces, until it is checked.
    """

    address: str | None
    candidate: Sequence[Piece] = ()
    bound: tuple[ModelData, Problem] | None = None
    snapshot: dict[str, Any] | None = None

    @classmethod
    def of(cls, data: ModelData, problem: Problem, snapshot: dict[str, Any] | None = None) -> "Origin":
        return cls(address_of(data), bound=(data, problem), snapshot=snapshot)

    def pieces(self, n_rows: int) -> Sequence[Piece]:
        """Where the fit's rows should be; none if that is unknown."""
        if self.candidate:
            return self.candidate
        if self.bound is not None:
            return [Piece(self.bound[0].variables.source)]
        return [Piece(self.address, n_rows)] if self.address else []

    def data(self, specification: Specification, summaries: Summaries) -> tuple[ModelData, Problem]:
        if self.bound is None:
            self.bound = self._checked(specification, summaries)
        return self.bound

    def _checked(self, specification: Specification, summaries: Summaries) -> tuple[ModelData, Problem]:
        """Compare contents, by a least-squares pass: copying a store changes its dates but not its values."""
        if not (self.candidate or self.address):
            raise DistGLMError(
                "This needs the data, and the fit was not made from a store that holds all its rows. "
                "Use dg.load(path, data=...)."
            )
        design, grid = specification.design, specification.grid
        changed = (
            "The data given are not those"
            if self.candidate
            else f"The data at {self.address} have changed from those"
        )
        advice = "Fit again, or pass the original data with dg.load(path, data=...)."
        try:
            data = bind(
                design.formula,
                joined(self.candidate or [Piece(str(self.address))], specification.dim, grid),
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
            again = refit.estimate(data, problem)[0] if refit else fit_least_squares(problem)
            now = again.gather("checking the data", grid.size, _signature, refit is not None)
        except DistGLMError as error:
            raise DistGLMError(f"{changed} that were fitted. {error} {advice}") from error
        if not _agreement(before, now, specification).all():
            raise DistGLMError(f"{changed} that were fitted. {advice}")
        return data, problem


def agreement(specification: Specification, solution: Solution, data: ModelData) -> np.ndarray:
    """For each outcome of a least-squares `solution`, whether the data give it again."""
    mask = specification.grid.mask_at(solution["index"])
    again = fit_least_squares(make_problem(data, specification.design, mask, False, specification.basis))
    now = _signature(select(again.parts, solution["index"]), False)
    return _agreement(_signature(solution, False), now, specification)


def _agreement(
    before: dict[str, np.ndarray], now: dict[str, np.ndarray], specification: Specification
) -> np.ndarray:
    tolerance = max(1e-8, 1e3 * specification.basis.noise)
    return np.all(
        [np.isclose(now[name], each, tolerance, 0, equal_nan=True) for name, each in before.items()], axis=0
    )


def address_of(data: ModelData) -> str | None:
    address = data.variables.dataset.encoding.get("source")
    return address and public_address(address)


def whole_store(data: ModelData) -> Store | None:
    """The store at the data's address, if the model's variables are just as `dg.open` gave them.

    A selection or a changed variable keeps the address, so that says nothing.
    """
    dataset, store = data.variables.dataset, None
    for name in (name for name in data.names if address_of(data) and name not in dataset.xindexes):
        array = Source.of(dataset.variables[name].data).data
        while hasattr(array, "array"):  # through xarray's lazy wrappers
            array = array.array
        if not isinstance(array, zarr.Array) or (array.path, array.shape) != (name, dataset[name].shape):
            return None
        if store not in (None, array.store):
            return None
        store = array.store
    return store


def snapshot_of(data: ModelData) -> dict[str, Any] | None:
    if (store := whole_store(data)) is None:
        return None
    snapshot = identity.snapshot(store, data.names, data.dim)
    return snapshot if snapshot["rows"] == data.table.n_obs else None  # it grew after it was opened


def _signature(solution: Solution, same_estimator: bool) -> dict[str, np.ndarray]:
    """Sums that change with any value of the outcome or the design."""
    failed = np.isnan(solution["rss"])
    spread = np.sqrt(np.abs(np.where(failed, np.nan, solution["tss"])))
    own = solution.roots["cov"] if same_estimator else solution.gram_roots
    sums = {
        "rss": solution["rss"],
        "tss": solution["tss"],
        "above": np.abs(solution["mean"] + spread) + spread,
        "below": np.abs(solution["mean"] - spread) + spread,
        "design": np.square(own.table).sum(axis=1)[own.pattern],
    }
    sums = {name: np.where(failed, np.nan, values) for name, values in sums.items()}
    return {**sums, "fitted": np.ones(len(solution), bool), "n": solution["n"]}
