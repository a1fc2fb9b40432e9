"""Template rendering, with every value escaped."""

import jinja2

ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("paper_figures.pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.tests["instance"] = isinstance


def render_template(template: str, **values: object) -> bytes:
    return ENVIRONMENT.get_template(template).render(values).encode()
