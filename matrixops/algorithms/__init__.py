"""The parts that update rules and starts are built from, as expressions."""
