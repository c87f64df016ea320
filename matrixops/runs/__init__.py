"""Run folders: what identifies a run, who may write to it, and its checkpoints."""
