"""Running a chat template. It is a module apart, so that plain prompts do not import Jinja."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

_FAULTS = TypeError, LookupError, ArithmeticError, AttributeError, RecursionError


class _Generation(Extension):
    """`{% generation %}` only marks the assistant's text, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    """In a sandbox, with what templates expect of transformers."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox.from_string(template)


def rendered(template: str, variables: Mapping[str, Any]) -> str:
    """Raises ValueError if the template fails on them."""
    try:
        return _compiled(template).render(variables)
    except (jinja2.TemplateError, *_FAULTS) as error:
        raise ValueError(error) from None
