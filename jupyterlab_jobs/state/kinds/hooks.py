"""Objects with pickling hooks, such as `__getstate__`, which may copy or leave out attributes.

A job should behave like a local run, where no hook is called. So the hooks run, to make again what
cannot be pickled, and then the attributes are put back as they were.
"""

from __future__ import annotations

import contextlib
import copyreg
import enum
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from jupyterlab_jobs.secrets.patterns import looks_secret
from jupyterlab_jobs.state.introspection import (
    attributes_of,
    defining_class,
    is_installed,
    per_class,
)
from jupyterlab_jobs.state.kinds import instances
from jupyterlab_jobs.state.kinds.context import ReduceContext, Reduced, temporarily_bound
from jupyterlab_jobs.state.kinds.instances import CREATION_HOOKS, REDUCE_HOOKS, user_hooks

# Code that uses these may keep numbers which mean nothing in another process.
_PROCESS_WORDS = {"id", "hash", "getpid", "get_ident", "fileno", "close", "ctypes", "__del__"}


def keeps_attributes(cls: type) -> bool:
    """Whether all attributes travel. Otherwise a library's hooks are trusted to choose them."""
    if is_installed(cls) or issubclass(cls, enum.Enum | type):
        return False
    library = list(filter(is_installed, cls.__mro__[:-1]))
    return (
        bool(user_hooks(cls))
        or any(not REDUCE_HOOKS.isdisjoint(vars(base)) for base in library)
        or not any(base.__dictoffset__ for base in library)
    )


class HookReducer:
    """The reducer for the instances of one class that has hooks."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        is_users = not is_installed(cls)
        self._is_left_alone = issubclass(cls, enum.Enum) or not (
            is_users or instances.is_transparent(cls)
        )
        self._keeps_all = keeps_attributes(cls)
        self._starts_blank = (
            is_users
            and instances.has_known_base(cls)
            and CREATION_HOOKS.isdisjoint(instances.added_hooks(cls))
        )
        self._is_made_by_library = is_users and CREATION_HOOKS.isdisjoint(user_hooks(cls))
        # Pickle would ask the new, empty instance for its __setstate__.
        self._forwards_getattr = defining_class(cls, "__getattr__") is not object and (
            defining_class(cls, "__setstate__") is object
        )

    def reduce(self, obj: Any, context: ReduceContext) -> Reduced | None:
        if self._is_left_alone:
            return None
        attributes = instances.copy_attributes(attributes_of(obj))  # A hook may change them.
        reduced = obj.__reduce_ex__(5)
        return None if isinstance(reduced, str) else self.amend(obj, reduced, attributes, context)

    def amend(
        self, obj: Any, reduced: Reduced, attributes: dict[str, Any], context: ReduceContext
    ) -> Reduced:
        """Add to a reduction what it would lose, and keep the user's constructor from running."""
        cls, content = self._cls, None
        maker, arguments, state, items, pairs, setter = reduced + (None,) * (6 - len(reduced))
        if self._starts_blank:
            maker, arguments = instances.reduce_blank(obj)
            content, items, pairs = instances.content_of(obj), None, None
        elif self._is_made_by_library and maker is cls:
            maker, arguments = instances.construct, (cls, arguments, True)
        elif self._is_made_by_library and maker is copyreg.__newobj__:  # type: ignore[attr-defined]
            maker, arguments = instances.construct, (cls, arguments[1:], False)
        kept = self._attributes_to_keep(obj, attributes, state, context) if context.stores else None
        if context.stores and (pickles := _inner_pickles(state, attributes)):
            named = _definitions_named(pickles, context.namespace)
            state, setter = (named, state, setter), _set_state_with_definitions
        if kept or content is not None or self._forwards_getattr:
            state = (content, without_own_dict(obj, state), setter, kept or ({}, None, None))
            setter = _restore
        return maker, arguments, state, items, pairs, setter

    def _attributes_to_keep(
        self, obj: Any, attributes: dict[str, Any], state: Any, context: ReduceContext
    ) -> Any:
        """The attributes to put back, the names of all, and `vars(obj)` if that is shared."""
        in_state, names = list(map(id, _state_parts(state))), None
        if self._keeps_all:
            attributes |= user_slots(obj)
            names, saved_ids = list(attributes), set(in_state)
            kept = {
                name: value
                for name, value in attributes.items()
                if id(value) in saved_ids
                or (not _stays_behind(self._cls, name, value) and context.can_travel(value))
            }
        else:
            saved = state if type(state) is dict else {}
            kept = {
                name: value
                for name, value in attributes.items()
                if saved.get(name, value) is not value and _is_copy(saved[name], value)
            }
            if _inner_pickles(state, attributes):  # They would arrive as copies.
                kept |= {
                    name: value
                    for name, value in attributes.items()
                    if not (name in saved or _is_secret_attribute(name, value))
                    and context.can_travel(value)
                }
        is_shared = context.shares_attributes(obj, ours=in_state.count(id(attributes_of(obj))))
        if is_shared and (len(kept) == len(names) if names else context.can_travel(attributes)):
            return kept, names, attributes_of(obj)
        return (kept, names, None) if kept or names is not None else None


def user_slots(obj: Any) -> dict[str, Any]:
    """The slots that the user's classes define. A library's hooks handle its own."""
    members = instances.slot_descriptors(type(obj))
    filled = instances.slots_of(obj).items()
    return {name: value for name, value in filled if not is_installed(members[name].__objclass__)}


def without_own_dict(obj: Any, state: Any) -> Any:
    """`state` with a copy in place of `vars(obj)`, which would load as the receiver's own."""
    own = attributes_of(obj)
    if type(state) is tuple:
        return tuple(instances.copy_attributes(part) if part is own else part for part in state)
    return instances.copy_attributes(state) if state is own else state


def _state_parts(state: Any) -> Iterator[Any]:
    for part in state if type(state) is tuple else [state]:
        yield part
        if type(part) is dict:
            yield from part.values()


def _is_copy(saved: Any, value: Any) -> bool:
    """Whether a library's hook saved a container or an array as an equal one."""
    kinds = (list, dict, set, getattr(sys.modules.get("numpy"), "ndarray", list))
    if type(saved) is not type(value) or type(value) not in kinds:
        return False
    if type(value) is set:
        return set(map(id, saved)) == set(map(id, value))
    if type(value) in (list, dict):
        one, other = ([*x, *x.values()] if type(x) is dict else x for x in (saved, value))
        return list(map(id, one)) == list(map(id, other))
    return not value.dtype.hasobject and pickle.dumps(saved) == pickle.dumps(value)


def _stays_behind(cls: type, name: str, value: Any) -> bool:
    """Whether a hook has good reason to leave out an attribute that could travel."""
    if _is_secret_attribute(name, value):
        return True
    numbers = value if type(value) in (dict, set) else [value]
    return name in _process_bound_names(cls) and any(type(each) is int for each in numbers)


def _is_secret_attribute(name: Any, value: Any) -> bool:
    if type(value) is dict:
        return any(type(v) is not dict and _is_secret_attribute(k, v) for k, v in value.items())
    if type(value) is bytes:
        value = value[:4096].decode(errors="replace")
    return type(value) is str and looks_secret(str(name).strip("_"), value[:4096])


@per_class
def _process_bound_names(cls: type) -> set[str]:
    """The names used by those of its methods that deal in ids, hashes or descriptors."""
    found = set()
    for name, member in (item for base in cls.__mro__[:-1] for item in vars(base).items()):
        function = member.fget if type(member) is property else member
        codes = [function.__code__] if type(function) is types.FunctionType else []
        for code in codes:
            codes += [constant for constant in code.co_consts if type(constant) is types.CodeType]
        words = {name}.union(*(code.co_names for code in codes))
        if words & _PROCESS_WORDS:
            found |= words
    return found


def _restore(obj: Any, whole: tuple[Any, Any, Any, Any]) -> None:
    """Set the state by the class's hooks, and then put back the attributes that were kept."""
    content, state, setter, (kept, names, shared) = whole
    before = instances.copy_attributes(attributes_of(obj))
    instances.set_content(obj, content)
    set_state(obj, state, setter)
    if names is None:
        attributes_of(obj).update(kept)
    else:
        _restore_attributes(obj, kept, names, before, shared)
    if shared is not None:
        instances.adopt_attributes(obj, shared)


def _set_state_with_definitions(obj: Any, whole: tuple[dict[str, Any], Any, Any]) -> None:
    """Set a state whose inner pickles look up notebook classes in `__main__`."""
    definitions, state, setter = whole
    with temporarily_bound(vars(sys.modules["__main__"]), definitions):
        set_state(obj, state, setter)


def _restore_attributes(
    obj: Any, kept: dict[str, Any], names: list[str], before: dict[str, Any], shared: Any
) -> None:
    """Merge the kept attributes with those that the hooks made, in the sender's order."""
    own, slots = attributes_of(obj), instances.slot_descriptors(type(obj))
    made = instances.copy_attributes(own) | user_slots(obj)
    if len(kept) < len(names):
        # A flag such as `connected` describes the part that stayed behind, so the hook's wins.
        flags = {name: made[name] for name in kept if type(made.get(name)) is bool}
        kept = made | kept | flags
    # Keep what this side never sent, where the other has nothing or a hook's blank value.
    unsent = {
        name: value
        for name, value in before.items()
        if name not in names or (_is_secret_attribute(name, value) and _is_blank(kept.get(name)))
    }
    ordered = {name: kept[name] for name in names if name in kept} | kept | unsent
    of_library = {n: v for n, v in instances.slots_of(obj).items() if n not in made}
    instances.set_slots(obj, of_library | ordered)
    if own is not obj and own is not shared:
        own.clear()
        own.update({name: value for name, value in ordered.items() if name not in slots})


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) in (str, bytes, dict) and not value)


def set_state(obj: Any, state: Any, setter: Any) -> None:
    """Apply the state of a reduction as the unpickler would."""
    if state is None:
        return
    if setter:
        setter(obj, state)
    elif hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        attributes_of(obj).update(attributes or {})
        for name, value in slots.items():
            object.__setattr__(obj, name, value)


def _inner_pickles(state: Any, attributes: dict[str, Any]) -> list[bytes]:
    """The pickles that a library's hooks have put in the state, as skorch does."""
    added = (v for n, v in state.items() if n not in attributes) if type(state) is dict else ()
    return [
        value
        for value in added
        if type(value) is bytes and value.startswith(pickle.PROTO) and value.endswith(pickle.STOP)
    ]


def _definitions_named(pickles: list[bytes], namespace: dict[str, Any]) -> dict[str, Any]:
    """The notebook's classes and functions that loading these pickles will look up."""
    import pickletools

    words: set[str] = set()
    with contextlib.suppress(ValueError):  # It only looked like a pickle.
        for _, argument, _ in (step for each in pickles for step in pickletools.genops(each)):
            words.update(argument.replace(".", " ").split() if type(argument) is str else ())
    return {
        name: value
        for name in sorted(words & namespace.keys() if "__main__" in words else ())
        if issubclass(type(value := namespace[name]), type | types.FunctionType)
        and value.__module__ == "__main__"
    }
