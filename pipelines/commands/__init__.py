"""The Luigi tasks that users run."""
