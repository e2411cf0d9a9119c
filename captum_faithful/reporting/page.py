"""This module writes a page: one HTML file that holds its own style, script and pictures.

A page's Content-Security-Policy lets it fetch nothing, and run no script but page.js.
"""

import base64
import hashlib
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup

from captum_common.storage import replacing

from . import wording

# The policy of every release's pages starts so. An existing file without it is never overwritten.
_PAGE_MARK = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_page(path: Path, template: str, **content: object) -> None:
    """Fill in one of this package's templates, and write it. All of the content is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("captum_faithful", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = resources.files(__package__).joinpath("page.js").read_text(encoding="utf-8")
    environment.globals["page_script"] = Markup(script)
    environment.globals["security_policy"] = Markup(_policy_allowing(script))
    environment.globals["counted"] = wording.counted
    environment.filters["isolated"] = wording.isolated
    environment.filters["name_without_folders"] = wording.name_without_folders
    environment.filters["message_without_folders"] = wording.message_without_folders

    html = environment.get_template(template).render(content)
    with replacing(path, _PAGE_MARK, text=True) as file:
        file.write(html)


def _policy_allowing(script: str) -> str:
    digest = hashlib.sha256(script.encode()).digest()
    return f"{_PAGE_MARK.decode()}; script-src 'sha256-{base64.b64encode(digest).decode()}'"
