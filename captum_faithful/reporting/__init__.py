"""From a results file to a page, and to CSV and LaTeX."""
