"""Jobs that use a fitted model: scoring cells, ranking items and measuring held-out error."""
