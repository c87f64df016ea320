"""One module for each model. A model knows no Luigi, no files and no engine."""
