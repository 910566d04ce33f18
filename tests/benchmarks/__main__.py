import argparse

import jax

from tests.benchmarks import constrained, first, fitting, scale, speed, structure, sweep

PARTS = {
    "first": first.report,
    "speed": speed.report,
    "structure": structure.report,
    "constrained": constrained.report,
    "fitting": fitting.report,
    "sweep": sweep.report,
    "scale": scale.report,
}

parser = argparse.ArgumentParser(description="Print the tables of docs/benchmarks.md.")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default all")
names = parser.parse_args().parts or list(PARTS)
if unknown := set(names) - set(PARTS):
    parser.error(f"no such part: {', '.join(sorted(unknown))}")
jax.config.update("jax_enable_x64", True)
for name in names:
    print(f"\n## {name}\n")
    PARTS[name]()
