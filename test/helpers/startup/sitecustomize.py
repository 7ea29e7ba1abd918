"""Each Python that the tests start runs this first. The collector took a third of its time to import torch and exit."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
