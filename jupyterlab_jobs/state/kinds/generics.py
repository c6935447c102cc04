"""pydantic's generic models, such as `Page[int]`, which are classes that it makes and remembers.

Two that were made alike would still be different classes, whose instances are never equal. So one
that arrives is remembered too, and gives way to one that this side has already.
"""

from __future__ import annotations

import sys
from typing import Any

from jupyterlab_jobs.state.kinds.context import Context, Reduced

_METADATA = "__pydantic_generic_metadata__"
_CACHE = "pydantic._internal._generics"


def amend(cls: type, reduced: Reduced, context: Context) -> Reduced:
    """`reduced` takes `cls` apart as any class. Subscripting anew would fail inside a cycle."""
    metadata = vars(cls).get(_METADATA)
    if not (context.stores and metadata and metadata["origin"]):
        return reduced
    maker, arguments, (_, *state), _, _, setter = reduced
    key = (metadata["origin"], metadata["args"])
    return _find_or_make, (*key, maker, arguments), (setter, (None, *state)), None, None, _fill


def _find_or_make(origin: Any, parameters: tuple[Any, ...], maker: Any, arguments: Any) -> Any:
    cache = sys.modules[_CACHE]
    if known := cache.get_cached_generic_type_early(origin, parameters):
        return known
    cls = maker(*arguments)
    type.__setattr__(cls, _METADATA, None)
    cache.set_cached_generic_type(origin, parameters, cls, origin, parameters)
    return cls


def _fill(cls: type, whole: tuple[Any, Any]) -> None:
    setter, state = whole
    if vars(cls)[_METADATA] is None:
        setter(cls, state)
