"""Turns the raw results that report.py gathers into tables and a chart."""
