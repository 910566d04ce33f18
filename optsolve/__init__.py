"""Root finding, least squares, minimisation and linear solves in JAX."""

from optsolve import compat
from optsolve._api.batch_map import batch_map
from optsolve._api.constraints import Constraint
from optsolve._api.entry_points import fixed_point, least_squares, minimise, root_find
from optsolve._api.linear_solve import linear_solve
from optsolve._api.norms import max_norm, rms_norm, two_norm
from optsolve._api.quadratic_program import quadratic_program
from optsolve._api.slogdet import slogdet
from optsolve._derivatives.adjoints import ImplicitAdjoint, RecursiveCheckpointAdjoint
from optsolve._fits.compare import compare
from optsolve._fits.curve_fit import curve_fit
from optsolve._fits.fit import Fit
from optsolve._fits.fit_individuals import fit_individuals
from optsolve._fits.global_fit import global_fit
from optsolve._fits.goodness import residuals
from optsolve._fits.group import group
from optsolve._fits.likelihood_fit import likelihood_fit
from optsolve._fits.mixed.effects import Spread
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.mixed.mixed_fit import mixed_fit
from optsolve._fits.simulate import simulate
from optsolve._fits.storage.results import load, save
from optsolve._fits.summary import summary
from optsolve._linear.cholesky import Cholesky
from optsolve._linear.lu import LU
from optsolve._linear.qr import QR
from optsolve._linear.sparse import SparseLU
from optsolve._linear.structured.banded import Banded
from optsolve._linear.structured.block_diagonal import BlockDiagonal
from optsolve._linear.structured.block_tridiagonal import BlockTridiagonal
from optsolve._linear.structured.bordered import Bordered
from optsolve._linear.structured.kronecker import Kronecker
from optsolve._linear.structured.low_rank import LowRankUpdate
from optsolve._methods.auto import (
    Auto,
    BestSoFarFixedPoint,
    BestSoFarLeastSquares,
    BestSoFarMinimiser,
    BestSoFarRootFinder,
)
from optsolve._methods.bracketing import Bisection, Chandrupatla
from optsolve._methods.conjugate_gradient import (
    NonlinearCG,
    dai_yuan,
    fletcher_reeves,
    hestenes_stiefel,
    polak_ribiere,
)
from optsolve._methods.external import External
from optsolve._methods.first_order import GradientDescent, OptaxMinimiser
from optsolve._methods.fixed_point import Anderson, FixedPointIteration
from optsolve._methods.gauss_newton import Dogleg, GaussNewton
from optsolve._methods.golden import GoldenSearch
from optsolve._methods.levenberg_marquardt import (
    IndirectLevenbergMarquardt,
    LevenbergMarquardt,
)
from optsolve._methods.multistart import Multistart
from optsolve._methods.nelder_mead import NelderMead
from optsolve._methods.newton import Broyden, Chord, Newton
from optsolve._methods.quasi_newton import BFGS, DFP, LBFGS
from optsolve._methods.sequential.sqp import SQP
from optsolve._methods.stepping import AbstractSolver
from optsolve._methods.trust_region_newton import TrustRegionNewton
from optsolve._problem.compression import Sparse
from optsolve._problem.problem import Point
from optsolve._solution import RESULTS, Solution

__version__ = "0.1.0"

__all__ = [
    "BFGS",
    "DFP",
    "LBFGS",
    "LU",
    "QR",
    "RESULTS",
    "SQP",
    "AbstractSolver",
    "Anderson",
    "Auto",
    "Banded",
    "BestSoFarFixedPoint",
    "BestSoFarLeastSquares",
    "BestSoFarMinimiser",
    "BestSoFarRootFinder",
    "Bisection",
    "BlockDiagonal",
    "BlockTridiagonal",
    "Bordered",
    "Broyden",
    "Chandrupatla",
    "Cholesky",
    "Chord",
    "Constraint",
    "Dogleg",
    "External",
    "Fit",
    "FixedPointIteration",
    "GaussNewton",
    "GoldenSearch",
    "GradientDescent",
    "ImplicitAdjoint",
    "IndirectLevenbergMarquardt",
    "Kronecker",
    "LevenbergMarquardt",
    "LowRankUpdate",
    "MixedFit",
    "Multistart",
    "NelderMead",
    "Newton",
    "NonlinearCG",
    "OptaxMinimiser",
    "Point",
    "RecursiveCheckpointAdjoint",
    "Solution",
    "Sparse",
    "SparseLU",
    "Spread",
    "TrustRegionNewton",
    "batch_map",
    "compare",
    "compat",
    "curve_fit",
    "dai_yuan",
    "fit_individuals",
    "fixed_point",
    "fletcher_reeves",
    "global_fit",
    "group",
    "hestenes_stiefel",
    "least_squares",
    "likelihood_fit",
    "linear_solve",
    "load",
    "max_norm",
    "minimise",
    "mixed_fit",
    "polak_ribiere",
    "quadratic_program",
    "residuals",
    "rms_norm",
    "root_find",
    "save",
    "simulate",
    "slogdet",
    "summary",
    "two_norm",
]
