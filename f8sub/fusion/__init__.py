"""The parts of `fuse_`: one product for several weights, the modules that call it, and the checks that allow them."""
