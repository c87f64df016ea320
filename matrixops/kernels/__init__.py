"""What runs on some rows of a matrix. Kernels take arrays and return arrays."""
