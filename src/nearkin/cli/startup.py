"""Process settings that keep a short command from spending most of its time on start-up."""

import atexit
import gc
import sys

# Imports inside these packages are lazy: they load much that no command uses, such as scipy.stats
# and pandas. Other packages stay eager, as some import modules for their side effects, and Numba
# cannot resolve a lazy name in a kernel's globals.
_LAZY_PACKAGES = frozenset({"scipy", "sklearn"})


def reduce_garbage_collection() -> None:
    """Collect seldom, and not at exit: the libraries create many long-lived objects."""
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)


def enable_lazy_imports() -> None:
    """Defer each import in `_LAZY_PACKAGES` until its name is used."""
    if sys.version_info >= (3, 15):
        sys.set_lazy_imports_filter(_is_lazy_import)
        sys.set_lazy_imports("all")


def _is_lazy_import(importer: str | None, module: str, names: tuple[str, ...] | None) -> bool:
    # `_distributor_init` is imported only for its side effect: it loads a wheel's shared libraries.
    is_initializer = "_distributor_init" in (module.rpartition(".")[2], *(names or ()))
    return (importer or "").partition(".")[0] in _LAZY_PACKAGES and not is_initializer
