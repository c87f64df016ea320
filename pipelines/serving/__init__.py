"""What the serving tasks and the estimators share."""
