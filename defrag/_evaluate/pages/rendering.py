"""Fill a template, so that users' text stays text."""

import re

_OBEYED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def rendered(template: str, **values: object) -> str:
    import jinja2

    loader, strict = jinja2.PackageLoader(__package__, "."), jinja2.StrictUndefined
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=strict, finalize=_inert)
    return pages.get_template(template).render(**values)


def _inert(value: object) -> object:
    """Control characters, and those that reverse the direction of text, are spelled out."""
    return _OBEYED.sub(lambda found: ascii(found[0])[1:-1], value) if type(value) is str else value


def chunks_shown(chunk_size: int) -> int:
    """In one list of a page, which should stay a few megabytes."""
    return max(2, min(8, 65_536 // chunk_size))
