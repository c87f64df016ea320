"""The planner's stages, and the mappers and reducers that run its programs."""
