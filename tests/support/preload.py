"""What the fork server loads once for all of its children: the product, its libraries and its compiled kernels."""

import gc
import pkgutil
from importlib import import_module

from numba.extending import is_jitted

from fraudstream_core.kafka import librdkafka

STAGES = ("schemas", "core", "producer", "aggregator", "scorer", "retrainer")
# The command line inspects its terminal on import, and the others run on import.
NOT_PRELOADED = ("fraudstream.cli.", ".__main__", ".migrations.")
# Imported by the command line, on first use, or by `multiprocessing` as it imports the parent's main script.
LIBRARIES = ("typer", "rich.progress", "rich.table", "xgboost", "river.drift", "alembic.command", "uvicorn", "pytest")


def _product_modules():
    for package in ("fraudstream", *(f"fraudstream_{stage}" for stage in STAGES)):
        for found in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
            if not any(part in found.name for part in NOT_PRELOADED):
                yield import_module(found.name)


def _load_cached_kernels(module):
    for kernel in filter(is_jitted, list(vars(module).values())):
        # Only kernels release the lock. Their steps are compiled into them.
        if kernel.targetoptions.get("nogil"):
            # Numba has no public list of the signatures in its cache.
            for signature, *_ in kernel._cache._cache_file._load_index():
                kernel.compile(signature)


for library in LIBRARIES:
    import_module(library)
# Its kernels cannot be loaded before the C functions that they call are linked.
librdkafka.load()
for module in list(_product_modules()):
    _load_cached_kernels(module)
# Otherwise each child's collector would touch, and so copy, every page.
gc.freeze()
