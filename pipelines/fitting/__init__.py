"""From a model and its data to a result: the driver, the loop, and the solvers."""
