"""This package turns a results file into a report: a page, CSV files, LaTeX and a figure."""
