"""The docstrings of a settings model's fields.

pydantic's `use_attribute_docstrings` would parse their source at every start of the command.
"""

import ast
import inspect
from itertools import pairwise

from shm_daemon.settings import Settings


def read_field_docstrings(model):
    """Return the docstring of each field of `model` that has one, by its name."""
    docstrings = {}
    for base in (cls for cls in reversed(model.__mro__) if issubclass(cls, Settings)):
        for pair in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings
