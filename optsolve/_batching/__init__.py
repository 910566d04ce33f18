"""How solves behave under `vmap`: schedules, branches and failed lanes."""
