"""Stands in for one object's method for a while, leaving its class and the module tree alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def shadowed(owner: Any, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    # accelerate and nnsight keep their own stand-ins in the same place.
    earlier = vars(owner).get(method)
    vars(owner)[method] = replacement
    try:
        yield
    finally:
        if earlier is None:
            del vars(owner)[method]
        else:
            vars(owner)[method] = earlier
