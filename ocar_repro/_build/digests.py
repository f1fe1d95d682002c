"""Digests of a user's method or network: of its code, and of all that this code reaches.

From a function we follow its defaults and the globals, closure variables and imports that it names,
and from an object what a pickle of it would hold. A library's functions and classes are known by
name. Nothing depends on addresses, file names or line numbers, so another process finds the same
digest. What cannot be followed gives a digest that equals no other.
"""

import copyreg
import functools
import hashlib
import importlib
import importlib.util
import inspect
import io
import os
import runpy
import secrets
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._build import bytecode
from ocar_repro._build.user_code import ALWAYS_LIBRARIES, is_library, package_of

UNKNOWN = "unknown"  # how the digest of what cannot be followed starts

_ATOMS = (types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes)
_CONSTANTS = (tuple, frozenset, types.CodeType)  # whether equal ones are shared is Python's choice
# These decide no result. A run may go on with another device.
_INERT = (type(threading.Lock()), type(threading.RLock()), torch.device, types.GetSetDescriptorType)
_READ_ANY_GLOBAL = {"globals", "eval", "exec"}
_LOAD_ANY_CODE = (
    __import__,
    importlib.import_module,
    importlib.util.spec_from_file_location,
    runpy.run_path,
    runpy.run_module,
    sys.modules,
)
_NOT_BEHAVIOUR = bytecode.DESCRIPTIONS | {  # of a class. Python fills in some of these on demand
    "__annotations__",
    "__annotations_cache__",
    "__annotate_func__",
    "__slotnames__",
    "_abc_impl",
}
_OF_ANY_LAYER = vars(nn.Module()).keys()
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built in


class _CannotFollow(Exception):
    "Says what stands in the way of a digest."


def _contents(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in sorted(namespace) if not name.startswith("__")}


def _closure(function: types.FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    return variables


def _as_pickled(value: Any) -> list[Any]:
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:  # each type refuses in its own way
        raise _CannotFollow(f"a {type(value).__name__}") from error
    if isinstance(parts, str):  # it goes by name, as a cached function does
        return [parts, getattr(value, "__wrapped__", None)]
    return [
        *parts[:3],
        *(list(items) if isinstance(items, Iterator) else items for items in parts[3:]),
    ]


class _Hasher:
    "Hashes values with all that they reach. The installed `package` counts as the user's."

    def __init__(self, package: str | None = None) -> None:
        self.package = None if package in ALWAYS_LIBRARIES else package
        self.hash = hashlib.sha256()
        self.seen: dict[int, tuple[int, object]] = {}  # held, so that no id is used again
        self.strings: set[str] = set()
        self.variable = "it"  # the latest one that was followed

    def digest(self, value: object) -> str:
        try:
            self.add(value)
            if id(os.environ) in self.seen or id(os.getenv) in self.seen:
                self.add({key: os.environ[key] for key in sorted(self.strings & {*os.environ})})
        except _CannotFollow as error:
            obstacle = str(error)
        except Exception as error:  # a user's objects and imports can raise anything
            obstacle = f"something that raises {type(error).__name__}"
        else:
            return self.hash.hexdigest()[:16]
        return f"{UNKNOWN}-{secrets.token_hex(4)} ({self.variable} leads to {obstacle})"

    def add(self, value: Any) -> None:
        if type(value) in _ATOMS:
            data = value if type(value) is bytes else ascii(value).encode()
            self.hash.update(f"{type(value).__name__} {len(data)}:".encode())
            self.hash.update(data)
            if type(value) is str:
                self.strings.add(value)
        elif id(value) in self.seen:
            self.hash.update(f"@{self.seen[id(value)][0]};".encode())
        else:
            if type(value) not in _CONSTANTS:
                self.seen[id(value)] = len(self.seen), value
            self.hash.update(f"{type(value).__name__}(".encode())
            for part in self.parts(value):
                self.add(part)
            self.hash.update(b")")

    def parts(self, value: Any) -> Iterator[Any]:
        "What `value` is made of."
        if any(value is loader for loader in _LOAD_ANY_CODE) or value is sys.path:
            raise _CannotFollow("an import that is decided as it runs")
        if type(value) in (tuple, list):
            yield from value
        elif type(value) in (dict, types.MappingProxyType):
            yield from value.items()
        elif type(value) in (set, frozenset):  # whose order differs between processes
            yield from sorted(map(self._digest_apart, value))
        elif name := self._name_in_library(value):
            yield name
            yield from self._patches(value)
        elif isinstance(value, types.ModuleType):
            yield _contents(vars(value))
        elif isinstance(value, types.FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, types.CodeType):
            yield from bytecode.behaviour(value)
        elif isinstance(value, type):
            yield value.__name__, type(value), value.__bases__
            yield {key: vars(value)[key] for key in sorted(vars(value).keys() - _NOT_BEHAVIOUR)}
        else:
            yield from self._object_parts(value)

    def _object_parts(self, value: Any) -> list[Any]:
        is_output = isinstance(value, io.IOBase) and not value.closed and not value.readable()
        if is_output or isinstance(value, _INERT) or value is os.environ:
            return []
        if isinstance(value, Tensor):
            flat = value.detach().to_dense().cpu().flatten().contiguous()
            data = hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()
            return [str(value.dtype), tuple(value.shape), value.requires_grad, data]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset, value.fdel]
        if isinstance(value, weakref.ref):
            return [value()]
        return [type(value), *_as_pickled(value)]

    def _digest_apart(self, value: object) -> str:
        other = copy(self)
        other.hash = hashlib.sha256()
        other.seen = self.seen if type(value) in _ATOMS else dict(self.seen)
        other.add(value)
        return other.hash.hexdigest()

    def is_users(self, namespace: Mapping[str, Any]) -> bool:
        return package_of(namespace) == self.package or not is_library(namespace)

    def is_users_function(self, value: object) -> bool:
        return isinstance(value, types.FunctionType) and self.is_users(value.__globals__)

    def _name_in_library(self, value: Any) -> str | None:
        "The name under which a library holds `value`, if one does."
        if isinstance(value, types.ModuleType):
            return None if self.is_users(vars(value)) else value.__name__
        if not (isinstance(value, type) or inspect.isroutine(value)):
            return None
        if self.is_users_function(value):
            return None
        if isinstance(value, type) and not value.__flags__ & _HEAP_TYPE:
            return f"{value.__module__}.{value.__qualname__}"
        # The second home is for the likes of `random.random`, a method of a hidden generator.
        homes = getattr(value, "__module__", None), type(getattr(value, "__self__", 0)).__module__
        for home in homes:
            module = sys.modules.get(home or "")
            if module is None or self.is_users(vars(module)):
                continue
            for name in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
                with suppress(AttributeError):
                    if attrgetter(name)(module) is value:
                        is_ours = package_of(vars(module)) == "ocar_repro"  # whose modules move
                        return name if is_ours else f"{home}.{name}"
        return None

    def _patches(self, value: object) -> list[Any]:
        "The functions that a user has set on a library's class."
        bases = value.__mro__ if isinstance(value, type) else ()
        found = [item for base in bases for item in vars(base).items()]
        return sorted((i for i in found if self.is_users_function(i[1])), key=lambda item: item[0])

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        code = function.__code__
        closure = _closure(function)
        yield function.__defaults__, function.__kwdefaults__, dict(sorted(vars(function).items()))
        if not self.is_users_function(function):  # such as what a library's decorator returns
            yield code.co_qualname, closure
            return
        yield code
        for use in dict.fromkeys(bytecode.uses(code)):
            scope = function.__globals__ if use.is_global else closure
            self.variable = use.name
            if use.name in scope:
                yield from self._used(scope[use.name], use.attributes)
            elif use.name in _READ_ANY_GLOBAL:
                yield _contents(function.__globals__)
            elif use.name == "__import__":
                yield __import__
        for module, names, level in bytecode.imports(code):
            self.variable = f"the import of {module}"
            yield from self._imported(function.__globals__, module, names, level)

    def _used(self, value: Any, attributes: tuple[str, ...]) -> Iterator[Any]:
        "What is read of `value`: of a module only the attribute, and of a log nothing."
        if type(value) is list and attributes == ("append",):
            return
        if not (isinstance(value, types.ModuleType) and attributes):
            yield value
            return
        attribute = getattr(value, attributes[0], None)
        if self.is_users(vars(value)) or isinstance(attribute, types.ModuleType):
            yield from self._used(attribute, attributes[1:])
            return
        yield value.__name__
        yield from self._patches(attribute)
        followed = (*_LOAD_ANY_CODE, sys.path, os.environ, os.getenv)
        if self.is_users_function(attribute) or any(attribute is each for each in followed):
            yield attribute

    def _imported(
        self, scope: dict[str, Any], module: str, names: tuple[str, ...], level: int
    ) -> list[Any]:
        "What an import within a function takes from a user's module, which is imported now."
        package = module.partition(".")[0]
        if not level and package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if spec is None:
                return []
            place = spec.origin if spec.has_location else None
            paths = spec.submodule_search_locations
            if not self.is_users({"__name__": package, "__file__": place, "__path__": paths}):
                return []
        elif not level and not self.is_users(vars(sys.modules[package])):
            return []
        imported = __import__(module, scope, None, names, level)
        return [getattr(imported, name) for name in names] or [imported]


class _NetworkHasher(_Hasher):
    "Leaves out the weights, which change in training and may differ between seeds."

    def parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, nn.Module):
            yield from self.layers(value)
        elif not isinstance(value, Tensor):
            yield from super().parts(value)

    def _used(self, value: Any, attributes: tuple[str, ...]) -> Iterator[Any]:
        if type(value) is Tensor:  # a constant that the code names, such as a mean
            yield self._object_parts(value)
        else:
            yield from super()._used(value, attributes)

    def layers(self, network: nn.Module) -> list[list[Any]]:
        "For each layer, what its name, its shapes and its `extra_repr` do not tell."
        return [parts for parts in map(self._layer, network.modules()) if parts]

    def _layer(self, layer: nn.Module) -> list[Any]:
        parts: list[Any] = []
        for name in sorted(_OF_ANY_LAYER):
            if name.endswith("_hooks"):
                parts += [hook for hook in vars(layer)[name].values() if self._is_users(hook)]
        names = sorted(vars(layer).keys() - _OF_ANY_LAYER)
        attributes = {name: vars(layer)[name] for name in names}
        if not self._name_in_library(type(layer)):
            return [*parts, type(layer), attributes]
        if type(layer).__module__.startswith("ocar_repro."):
            return parts
        return parts + [(name, value) for name, value in attributes.items() if callable(value)]

    def _is_users(self, hook: object) -> bool:
        function: Any = hook.func if isinstance(hook, functools.partial) else hook
        if not inspect.isroutine(function):
            function = type(function).__call__
        return self.is_users_function(getattr(function, "__func__", function))


def function_digest(function: Callable[..., Any]) -> str:
    "The digest of a user's function or class. Its own package is followed, even if installed."
    home = getattr(getattr(function, "func", function), "__module__", None)
    return _Hasher(str(home).partition(".")[0]).digest(function)


def network_digest(network: nn.Module) -> str | None:
    "The digest of a user's classes, attributes and hooks in `network`. None if it has none."
    hasher = _NetworkHasher()
    return hasher.digest(network) if hasher.layers(network) else None
