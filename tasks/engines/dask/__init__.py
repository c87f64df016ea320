"""The Dask engine. Workers import this, so it imports nothing."""
