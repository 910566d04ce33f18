"""NIST's certified fits, where the reference data are at hand."""

import runpy

import numpy as np

import optsolve as ox


def test_nist_fits_have_six_digits(reference, standard_promotion):
    problems = runpy.run_path(str(reference / "problems.py"))["nist_problems"]()
    hardest = [p for p in problems if p.difficulty == "higher"]
    assert len(hardest) == 16
    for p in hardest:
        solution = ox.least_squares(
            p.fn, ox.LevenbergMarquardt(), p.y0, p.args, max_steps=2_000
        )
        np.testing.assert_allclose(solution.value, p.certified, 1e-6, err_msg=p.name)
