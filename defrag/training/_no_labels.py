"""A batch without labels has a loss of 0, where torch and Trainer would divide 0 by 0.

No key of the batch can do that: Trainer replaces `num_items_in_batch` with its own count, and an
added label would be false. So the labels' class does. Importing this loads torch's compiler.
"""

from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.overrides import get_default_nowrap_functions


class NoLabels(torch.Tensor):
    """It stays with the labels as a model shifts and moves them, and ends with their summed loss."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a compiled graph takes no subclass
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in (torch.Tensor.__format__, torch.Tensor.__deepcopy__):  # for plain ones only
                return func(args[0].as_subclass(torch.Tensor), *args[1:])
            if func in (torch.Tensor.div, torch.Tensor.__truediv__) and len(args) == 2:
                total, count = args
                return func(total, count + ((total == 0) & (count == 0)), **kwargs)
            result = func(*args, **kwargs)
            if func is cross_entropy:
                if kwargs["reduction"] == "sum":
                    return result.as_subclass(cls)
                return result.where((args[1] != kwargs["ignore_index"]).any(), 0)
            if type(result) is not torch.Tensor or func in get_default_nowrap_functions():
                return result
            is_labels = result.dtype == torch.int64 and result.ndim > 0
            return result.as_subclass(cls) if is_labels else result
