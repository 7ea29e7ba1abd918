"""Each Python that the tests start runs this first, since collecting garbage slows its imports and its exit."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
