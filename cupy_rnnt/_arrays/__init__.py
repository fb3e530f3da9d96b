"""The front end for NumPy, CuPy and DLPack arrays."""
