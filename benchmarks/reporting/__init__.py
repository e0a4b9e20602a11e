"""Turns the raw results that report.py gathers into pages and a chart."""
