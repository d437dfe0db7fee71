"""Moving arrays between NumPy and torch by their bytes."""

import numpy as np
import torch


def to_torch(x, device):
    words = torch.from_numpy(np.array(x, order="C").view(f"i{x.itemsize}"))
    return words.to(device).view(getattr(torch, x.dtype.name))


def to_words(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).cpu().numpy()
