"""Loads the operator's logits processors, and turns a request's `vllm_xargs` into the ones that it uses."""

import importlib
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from fairlane.engine_api import InstalledProcessor, ProcessorUse
from fairlane.errors import StartupError
from fairlane.executor import FairExecutor
from fairlane.gateway.errors import invalid, one_of, shorten, unsupported
from fairlane.gateway.validation import convert, without_nulls
from fairlane.logits_processors import LogitsProcessor, Model

logger = logging.getLogger(__name__)

XARGS = "vllm_xargs"

_THREADS = 2
_MAX_REFUSAL_CHARS = 300


class ProcessorClass(NamedTuple):
    name: str  # as the operator gave it
    kind: type[LogitsProcessor]
    keys: frozenset[str]  # of its arguments
    shape: type[msgspec.Struct]  # a body with only those, so that an error names the whole path


def import_processors(names: Sequence[str]) -> list[ProcessorClass]:
    classes = [_import(name) for name in names]
    owners: dict[str, str] = {}
    for each in classes:
        for key in sorted(each.keys):
            if owners.setdefault(key, each.name) != each.name:
                raise _refusal(each.name, f"{owners[key]} also has the argument {key}; rename one of them")
    return classes


class LogitsProcessors:
    """One model's instances, in the operator's order."""

    def __init__(self, classes: Sequence[ProcessorClass] = (), model: Model | None = None) -> None:
        self._installed: list[tuple[ProcessorClass, InstalledProcessor]] = []
        for order, each in enumerate(classes):
            assert model
            with _blaming(each.name, f"it failed to start for the model {model.name}"):
                self._installed.append((each, InstalledProcessor(each.name, order, each.kind(model))))
        self._keys = sorted(key for each in classes for key in each.keys)
        self._executor = FairExecutor("fairlane-processors", threads=_THREADS, threads_per_tenant=1)

    def check_keys(self, xargs: Mapping[str, Any]) -> None:
        for key, value in xargs.items():
            if value is None or key in self._keys:
                continue
            if not self._keys:
                raise unsupported(XARGS, "This server has no logits processor that takes arguments. Leave it out.")
            param = f"{XARGS}.{shorten(key)}"
            message = f"{param} is not a known argument. This server's logits processors take {one_of(self._keys)}."
            raise invalid(param, message, "unknown_parameter")

    async def prepare(self, xargs: dict[str, Any], queue: str) -> tuple[ProcessorUse, ...]:
        """The operator's code runs on a thread, in the tenant's turn and at its cost."""
        given = without_nulls(xargs)
        wanted = [(each, one) for each, one in self._installed if each.kind.is_always_on or each.keys & given.keys()]
        if not wanted:
            return ()
        return await self._executor.run(queue, lambda: tuple(_prepare(*each, given) for each in wanted))

    def close(self) -> None:
        self._executor.close()


def _prepare(declared: ProcessorClass, processor: InstalledProcessor, given: dict[str, Any]) -> ProcessorUse:
    own = {key: value for key, value in given.items() if key in declared.keys}
    arguments = getattr(convert({XARGS: own}, declared.shape), XARGS)
    try:
        return ProcessorUse(processor, processor.instance.prepare(arguments))
    except ValueError as error:
        raise invalid(XARGS, f"In {XARGS}, {str(error)[:_MAX_REFUSAL_CHARS].rstrip('.')}.") from error


def _import(name: str) -> ProcessorClass:
    module_name, _, class_name = name.partition(":")
    with _blaming(name, "its module cannot be imported"):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):  # something that the module imports is missing
                raise
            raise _refusal(name, f"there is no module {module_name}; install it, or set PYTHONPATH") from error
    if (kind := getattr(module, class_name, None)) is None:
        raise _refusal(name, f"{module.__file__ or module_name} has no class {class_name}")
    if not (isinstance(kind, type) and issubclass(kind, LogitsProcessor)):
        raise _refusal(name, "it is not a subclass of fairlane.logits_processors.LogitsProcessor")
    if inspect.isabstract(kind):
        raise _refusal(name, f"it does not define {one_of(sorted(kind.__abstractmethods__))}")
    return _describe(name, kind)


def _describe(name: str, kind: type[LogitsProcessor]) -> ProcessorClass:
    if not (isinstance(kind.Arguments, type) and issubclass(kind.Arguments, msgspec.Struct)):
        raise _refusal(name, "its Arguments is not a subclass of msgspec.Struct")
    with _blaming(name, "its Arguments cannot be read from JSON"):
        msgspec.json.Decoder(kind.Arguments)
        keys = frozenset(field.encode_name for field in msgspec.structs.fields(kind.Arguments))
    if not (keys or kind.is_always_on):
        raise _refusal(name, "no request could use it; give it Arguments, or set is_always_on = True")
    return ProcessorClass(name, kind, keys, msgspec.defstruct("Body", [(XARGS, kind.Arguments)]))


@contextmanager
def _blaming(name: str, what: str) -> Iterator[None]:
    """The traceback is logged, as the fault is in the operator's own code."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        logger.exception("The logits processor %s cannot be loaded", name)
        raise _refusal(name, f"{what}: {type(error).__name__}: {error}") from error


def _refusal(name: str, cause: str) -> StartupError:
    return StartupError(f"--logits-processors {name}: {cause}")
