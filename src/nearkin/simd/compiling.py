"""The compile policy: how kernels are compiled, and when a cached build is reused.

Kernels are serial and release the GIL, and those that search never use fast-math. They compile on
first use, or in the background where the caller has a slower way to the same answer.
"""

import contextlib
import gc
import hashlib
import logging
import os
import pickle
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
from numba import njit, types
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys
from numba.extending import models, overload, register_model

from nearkin.simd.background import BackgroundCompiler, is_background_enabled

if numba.config.DISABLE_JIT:
    raise ValueError(
        "NUMBA_DISABLE_JIT is set, but nearkin's kernels run only when compiled. Unset it."
    )

_DIGEST_SIZE = hashlib.sha256().digest_size
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# These import no other layer, so an edit elsewhere leaves their many kernels cached.
_ENGINE_PACKAGES = ("simd", "search")
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

Function = Callable[..., Any]


class _InlinedLibrary(JITCodeLibrary):
    """The LLVM module of a helper, which is only ever linked into kernels.

    Numba would optimize it and generate its machine code, and do so again in each caller on the way
    up to the kernel. That is a quarter of the compile time.
    """

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda *_: None)  # there is no machine code to write to

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _InlinedCompiler(Compiler):
    def compile_extra(self, function: Function) -> Any:
        self.state.library = _InlinedLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


INLINE_OPTIONS = _OPTIONS | {
    "_nrt": False,  # reference counts on array arguments halve the speed of a tight loop
    "forceinline": True,
    "no_cpython_wrapper": True,
    "pipeline_class": _InlinedCompiler,
}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It cannot allocate or return arrays: pass them in."""
    return _enable_cache(njit(_nrt=False, **_OPTIONS)(function))


def learning_kernel(function: Function) -> Function:
    """Compile a `kernel` that may reorder and fuse arithmetic. It must never decide a neighbour."""
    return _enable_cache(
        njit(_nrt=False, fastmath={"reassoc", "contract", "nsz"}, **_OPTIONS)(function)
    )


def allocating_kernel(function: Function) -> Function:
    """Compile a function that Python calls and that creates arrays."""
    return _enable_cache(njit(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Compile a helper into each kernel that calls it. Python cannot call it."""
    return _ignore_integer_literals(njit(**INLINE_OPTIONS)(function))


def subroutine(function: Function) -> Function:
    """Like `inlined`, for a long helper with several call sites: a kernel gets one copy of it."""
    return _ignore_integer_literals(njit(**INLINE_OPTIONS | {"forceinline": False})(function))


def _ignore_integer_literals(dispatcher: Any) -> Function:
    """Numba would compile the helper again for each constant argument, or each initial value."""
    get_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: get_template(
        [types.unliteral(it) if isinstance(it, types.IntegerLiteral) else it for it in arguments],
        keywords,
    )
    return dispatcher


def inlined_by_type(choose: Function) -> Function:
    """Like `inlined`, but `choose` gets the types of the arguments and returns the function."""
    overload(choose, jit_options=INLINE_OPTIONS, strict=False)(choose)
    return choose


class KernelFunction:
    """An inlined helper that Python hands to a kernel, which is then compiled around it.

    Numba types a function by its address, so such a kernel would never be found in the cache.
    This class is typed by its name and source instead. Use it as a decorator, at module level.
    """

    def __init__(self, function: Function) -> None:
        self.__module__, self._name = function.__module__, function.__name__
        self._dispatcher = inlined(function)
        self._numba_type_ = _KernelFunctionType(self._dispatcher)

    def __reduce__(self) -> str:
        return self._name

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"Only a kernel can call {self._name}.")


class _KernelFunctionType(types.Dispatcher):
    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher)
        self._location = dispatcher.py_func.__module__, dispatcher.py_func.__name__
        self.name = f"{'.'.join(self._location)}.{_hash_sources(self._location[0])[:16]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_function_type, self._location


register_model(_KernelFunctionType)(models.OpaqueModel)


def _get_function_type(module: str, name: str) -> _KernelFunctionType:
    return getattr(import_module(module), name)._numba_type_


class KernelNotReadyError(Exception):
    """A kernel is not compiled yet, and the caller chose not to wait. It has not run."""


_is_deferring = ContextVar("is_deferring", default=False)
_background_compiler = BackgroundCompiler()
if hasattr(os, "register_at_fork"):  # the process is not a child of the new one
    os.register_at_fork(after_in_child=_background_compiler.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def defer_compilation(is_deferring: bool) -> Iterator[None]:
    """Choose whether a kernel with no build raises KernelNotReadyError, in this block."""
    token = _is_deferring.set(is_deferring)
    try:
        yield
    finally:
        _is_deferring.reset(token)


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The compiler creates many long-lived objects, and scanning them takes 7% of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _enable_cache(dispatcher: Any) -> Function:
    dispatcher._compiler.compile = _pause_garbage_collection()(dispatcher._compiler.compile)
    with contextlib.suppress(RuntimeError):  # no directory is writable: compile in every process
        dispatcher._cache = _KernelCache(dispatcher.py_func)
    return dispatcher


class _KernelCache(FunctionCache):
    """Numba's cache, with one checksummed file per build, named after the kernel's sources.

    Numba's own key misses an edit to a callee in another file. Its one index per function also
    lets two processes that compile different signatures overwrite each other's build.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports all that it can compile: half a second a process.
        rtsys.initialize(context)
        path = self._get_build_path(signature, context.codegen())
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            payload = content[_DIGEST_SIZE:]
            if hashlib.sha256(payload).digest() == content[:_DIGEST_SIZE]:
                return self._impl.rebuild(context, pickle.loads(payload))
        may_defer = _is_deferring.get() and is_background_enabled()
        if may_defer and _background_compiler.request_build(self._py_func, signature, path):
            raise KernelNotReadyError(self._py_func.__name__)
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, build: Any) -> None:
        if self._impl.check_cachable(build):
            payload = serialize.dumps(self._impl.reduce(build))
            # A partial write, as on a full disk, fails the checksum and costs one more compilation.
            with contextlib.suppress(OSError):
                self._impl.locator.ensure_cache_path()
                path = self._get_build_path(signature, build.codegen)
                path.write_bytes(hashlib.sha256(payload).digest() + payload)

    def _get_build_path(self, signature: Any, codegen: Any) -> Path:
        sources = _hash_sources(self._py_func.__module__)
        key = repr((sources, signature, codegen.magic_tuple(), numba.__version__))
        digest = hashlib.sha256(key.encode()).hexdigest()
        return Path(self._cache_path, f"{self._impl.filename_base}.{digest[:20]}.nbc")


@cache
def _announce_compiling() -> None:
    logging.getLogger("nearkin").warning(
        "Compiling nearkin's kernels for this CPU. This takes a few seconds, once."
    )


def _hash_sources(module: str) -> str:
    """Return a hash of every source file that a kernel in `module` can reach."""
    is_in_engine = module.removeprefix("nearkin.").partition(".")[0] in _ENGINE_PACKAGES
    return _hash_packages(_ENGINE_PACKAGES if is_in_engine else (".",))


@cache
def _hash_packages(names: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for name in names:
        for path in sorted((_PACKAGE_DIRECTORY / name).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
