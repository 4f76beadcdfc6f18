"""Fit the new rows of an update on their own, however few they are, and note what a first fit needs for one."""

from dataclasses import dataclass, replace

import numpy as np

from distglm import settings
from distglm.engine.design_rows import Builder, Columns, HeldDesign, Table, design_rows, factor_design
from distglm.engine.graph import one_blas_thread
from distglm.engine.least_squares import fit_least_squares
from distglm.engine.passes import Problem
from distglm.engine.summaries import Summaries
from distglm.errors import DistGLMError
from distglm.kernels.basis import Basis, Centring, merge_factors, triangular_factor
from distglm.kernels.rebasing import Frame, dependence_of, principal_frame
from distglm.kernels.varying import Layers
from distglm.model.data import ModelData
from distglm.model.design import Design
from distglm.model.growth.levels import joint_levels, joint_order, with_reference_of
from distglm.model.growth.shares import joint_means
from distglm.model.survey import RowCounts, check_size, declared_order, is_text, look_through, require_numbers

_PILOT_ROWS = 8192
_PILOT_CONDITION = 1e3


def dependence_in(design: Design, table: Table, basis: Basis) -> np.ndarray:
    """`Specification.dependence`. Only a rank-deficient design is read for it."""
    if basis.rank == design.n_columns:
        return np.empty((basis.rank, 0))
    with one_blas_thread():
        factor = factor_design(table, design.build_shared, basis.centring)
        return dependence_of(basis, merge_factors([factor, np.diag(design.layers[basis.centring.order] > 0)]))


def held_if_small(table: Table) -> Table:
    """New rows are looked through more than once, but should be fetched once."""
    return table.loaded() if 8 * table.n_obs * len(table.columns) <= settings.block_bytes() else table


def widened(design: Design, old: RowCounts, data: ModelData) -> tuple[Design, RowCounts | None]:
    """The design with the levels and means of the new rows too, and their counts if those were taken."""
    formula, table = design.formula, data.table
    factors = {name: formula.predictors[name] for name in design.levels}
    for name, each in formula.shared.items():
        if (
            name not in factors
            and each.expression.kind == "variable"
            and is_text(table, each.expression.name)
        ):
            raise DistGLMError(
                f"{name!r} held numbers in the fit, but holds text or categories in the new data."
            )
    require_numbers(formula, table, design.weights)
    if not (factors or design.weights or design.means):
        return design, None
    found = look_through(table, design.weights, factors, design.states)
    levels, orders = {}, {}
    for name, predictor in factors.items():
        before = design.orders.get(name, ())
        if order := joint_order([before, declared_order(predictor, data.declared)]) or before:
            orders[name] = order
        joint = joint_levels(predictor, [design.levels[name], found.values[name]], order)
        same = len(joint) == len(design.levels[name])
        levels[name] = (
            design.levels[name] if same else with_reference_of(design.levels[name], predictor, joint)
        )
    rows = found.counts(table)
    means = joint_means([design.means, found.means], [old, rows]) if rows.used else design.means
    return check_size(replace(design, levels=levels, orders=orders, means=means)), rows


def fit_batch(design: Design, data: ModelData, mask: np.ndarray) -> tuple[Summaries, Frame] | None:
    """With the design [1, X], which has a basis whatever the rows are. None if no row is used."""
    table, layers = data.table, np.r_[0, design.layers]
    with one_blas_thread():
        centring, factor = _factored(design, table)
        if factor[0, 0] == 0:
            return None
        frame, transform, noise = principal_frame(centring, factor, layers > 0)
        size, build = transform.shape[1], _Rotated(_WithOnes(design.build), centring, transform)
        constant = np.eye(1, size)[0]
        unchanged = np.arange(size), np.diag(np.where(constant, frame.level, 1.0)), np.empty((0, size))
        basis = Basis(Centring(constant, np.zeros(size)), *unchanged, noise)
        if not design.formula.has_layers:
            problem = Problem(data.outcome, mask, design_rows(table, build, constant, basis))
        else:
            held = HeldDesign(basis, basis.rows(*build(table.read(), table.n_obs)))
            of_column = np.pad(own := layers[layers > 0], (size - own.size, 0))
            problem = Problem(
                data.outcome, mask, held, Layers(of_column, bool(design.formula.varying_weights))
            )
    return fit_least_squares(problem), frame


def _factored(design: Design, table: Table) -> tuple[Centring, np.ndarray]:
    """The triangular factor of the shared columns. That of the first rows will do if they span them well."""
    build, size = _WithOnes(design.build_shared), design.n_columns + 1
    n_first = min(table.n_obs, _PILOT_ROWS, table.slab_rows(size))
    x, scale = build(table.head(n_first), n_first)
    centring = Centring.of(x, scale, np.eye(1, size)[0])
    factor = triangular_factor(centring.apply(x, scale))
    if n_first == table.n_obs:
        return centring, factor
    sizes = np.linalg.svd(factor / np.maximum(np.linalg.norm(factor, axis=0), 1e-300), compute_uv=False)
    if (sizes * _PILOT_CONDITION > sizes[0]).sum() == size - design.constant.any():
        return centring, factor
    return centring, factor_design(table, build, centring)


@dataclass(frozen=True)
class _WithOnes:
    build: Builder

    def __call__(self, columns: Columns, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        x, scale = self.build(columns, n_rows)
        return np.vstack([scale > 0, x]), scale


@dataclass(frozen=True)
class _Rotated:
    build: Builder
    centring: Centring
    transform: np.ndarray

    def __call__(self, columns: Columns, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        x, scale = self.build(columns, n_rows)
        return self.transform.T @ self.centring.apply(x, np.sign(scale)), scale
