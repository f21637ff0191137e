"""How kernels are declared and compiled."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

import numba
from numba import types
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin, register_jitable

from fairlane.engine.backends.cpu.arguments import Arguments
from fairlane.engine.backends.cpu.kernel_cache import Cache

# Inside a kernel these are raw pointers. In a kernel's arguments, the host gives tensors (or None) for them.
FLOATS, BYTES = types.CPointer(types.float32), types.CPointer(types.uint8)
INTS, LONGS = types.CPointer(types.int32), types.CPointer(types.int64)
Floats = Annotated[Any, FLOATS]
Ints = Annotated[Any, INTS]
Longs = Annotated[Any, LONGS]
Bytes = Annotated[Any, BYTES]
Doubles = Annotated[Any, types.CPointer(types.float64)]

Function = TypeVar("Function", bound=Callable[..., Any])

# No fast-math: LLVM may not reorder a sum, so a result never depends on how a loop was vectorised.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_CACHE = Cache()


def native(function: Function) -> Function:
    """A function that kernels call. It is compiled and cached as part of each caller."""
    compiled: Function = register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)
    return compiled


def inlined(function: Function) -> Function:
    """As `native`, for one that holds register tiles. LLVM would optimize those again at each level of calls."""
    compiled: Function = numba.njit(inline="always", **_OPTIONS)(function)
    return compiled


def entry_point(signature: Any) -> Callable[[Function], Function]:
    """A function that Python calls, and that runs without the GIL."""

    def compile_now(function: Function) -> Function:
        compiled: Function = _CACHE.compile(partial(numba.njit, signature, nogil=True, error_model="numpy"), function)
        return compiled

    return compile_now


class Kernel:
    """Compiles `function(arguments, task, scratch)`, which does one of a stage's independent tasks.

    `arguments` has the fields of a NamedTuple, whose class is given here, and may hold others. `scratch` is the
    calling thread's own memory, whose first four bytes are 0 at its first task of a stage.

    One that `takes_range` is `function(arguments, first, stop, scratch)`, and does several tasks of equal cost.
    """

    def __init__(self, arguments: type[tuple[Any, ...]], function: Callable[..., None], *, takes_range: bool) -> None:
        self.name = function.__name__.lstrip("_")
        self.takes_range = takes_range
        self._type = Arguments(arguments)
        tasks = (types.int64, types.int64) if takes_range else (types.int64,)
        signature = types.void(self._type, *tasks, FLOATS)
        self._compiled = _CACHE.compile(partial(numba.cfunc, signature, **_OPTIONS), function)
        self.address: int = self._compiled.address

    def pack(self, arguments: tuple[Any, ...]) -> bytes:
        """The arguments as the kernel reads them. The tensors among them must outlive the result."""
        return self._type.pack(arguments)


def kernel(arguments: type[tuple[Any, ...]], *, takes_range: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(arguments, function, takes_range=takes_range)


def define(name: Callable[..., Any], signature: Any, emit: Callable[..., Any]) -> None:
    """Inside kernels, a call of `name` with this signature becomes the LLVM code of `emit(builder, *arguments)`."""
    infer_global(name, types.Function(make_concrete_template(name.__name__, name, [signature])))

    def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else value

    lower_builtin(name, *signature.args)(lower)


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes an LLVM emitter callable inside kernels, where the `builder` argument is left out."""

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        define(emit, signature, emit)
        return emit

    return register
