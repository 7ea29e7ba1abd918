"""Calls each member of torch.Tensor, and each export protocol, with a Float8Tensor in each place.

test_memory.py runs this as a script. The last line that it prints names the call that crashed.
"""

import contextlib
import ctypes
import itertools
import pickle
import warnings

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from f8sub import Float8Tensor

ARGUMENTS = [
    *["", "0", "1", "0, 1", "1.5", "(16,)", "torch.int32", "f", "d", "w", "d, d", "w, w", "d, w", "w, d", "d, f"],
    *["w, f", "w, w, f", "0, i", "0, i, w", "0, i[None], w", "i, w", "(i,), w", "d > 0, w", "w.untyped_storage()"],
]
EXPORTS = [
    *["torch.from_dlpack(to_dlpack(w))", "torch.from_dlpack(w)", "np.from_dlpack(w)", "np.array(w)", "np.array([w])"],
    *["memoryview(w)", "bytes(w)", "torch.frombuffer(w, dtype=w.dtype)", "torch.tensor([w[0, 0]])", "torch.Tensor(w)"],
    *["torch.asarray(w)", "torch.tensor(w)", "torch.FloatTensor(w)", "torch.autograd.Variable(w)", "f'{w[0, 0]:.1f}'"],
    *["ctypes.string_at(w.data_ptr(), w.nbytes)", "ctypes.string_at(torch.Tensor.data_ptr(w[1:]), 4)"],
    *["torch.Tensor._make_subclass(torch.Tensor, w)", "pickle.dumps(w.untyped_storage())", "torch.from_numpy(w)"],
]
STORAGE_ARGUMENTS = ["", "0", "0, 0", "torch.float32", "d.untyped_storage()"]


def statements():
    for name in dir(Float8Tensor):
        is_ours = name not in dir(torch.Tensor)
        if is_ours or name in ("__class__", "__init__", "__new__", "__init_subclass__"):
            continue
        yield from (f"w.{name}", f"w.{name} = d", f"d.{name} = w")
        for receiver, arguments in itertools.product("wd", ARGUMENTS):
            if receiver == "w" or "w" in arguments:
                yield f"{receiver}.{name}({arguments})"
    for name, arguments in itertools.product(dir(torch.UntypedStorage), STORAGE_ARGUMENTS):
        if not name.startswith("_") or name in ("__getitem__", "__setitem__"):
            yield f"w.untyped_storage().{name}({arguments})"
    yield from EXPORTS


def main():
    warnings.simplefilter("ignore")
    values = torch.rand(4, 4)
    parts = Float8Tensor.from_hp(values)
    modules = {"torch": torch, "np": np, "ctypes": ctypes, "pickle": pickle, "to_dlpack": to_dlpack}
    for statement in statements():
        print(statement, flush=True)
        w = Float8Tensor(parts.qdata.clone(), parts.scale.clone(), (1, 4))
        names = modules | {"w": w, "d": values.clone(), "i": torch.arange(4), "f": lambda *numbers: 1.0}
        with contextlib.suppress(Exception):
            exec(statement if " = " in statement else f"result = {statement}", names)
        for tensor in names["d"], names.get("result"):  # A tensor without memory crashes only when it is read.
            if type(tensor) is torch.Tensor:
                with contextlib.suppress(Exception):
                    tensor.sum()


if __name__ == "__main__":
    main()
