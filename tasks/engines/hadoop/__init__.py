"""The Hadoop engine. Workers import this, so it imports nothing."""
