"""`captum-faithful report`."""

from argparse import Namespace

from ..reporting.report import write_report
from .terminal import printable


def run(arguments: Namespace) -> int:
    page = write_report(arguments.folder, reference=arguments.reference)
    print(f"The report is {printable(page)}; the CSV files, tables.tex and a figure are beside it.")
    return 0
