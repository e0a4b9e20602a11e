"""The workloads of operators.py, a file for each family, and the way they are timed."""
