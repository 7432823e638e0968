"""Slow imports, for a fork server to make once. No benchmark imports this module.

asv's fork server imports every module here, whereas a spawned process imports only its own
benchmark's. None of these imports starts a thread pool or a GPU.
"""

import contextlib
import gc
import importlib

for _name in ("arrayattn", "arrayattn_backends.torch", "torch._dynamo", "cupy"):
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)

# Or every child would walk, and so copy, all these objects when it collects garbage.
gc.freeze()
