"""What can be checked of a GPU program without a GPU."""

import re

import jax


def assert_fit_for_a_gpu(function, *inputs):
    """`function` must have no matrix product of its own."""
    export = jax.export.export(jax.jit(function), platforms=["cuda"])
    text = export(*inputs).mlir_module()
    assert "callback" not in " ".join(re.findall(r"custom_call @(\w+)", text))
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert [line for line in products if "HIGHEST" not in line] == []
