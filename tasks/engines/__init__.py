"""What runs jobs. Workers import this, so it imports nothing."""
