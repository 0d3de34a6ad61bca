import numpy as np


def compute(query: np.ndarray, key: np.ndarray) -> np.ndarray:
    # np.sqrt gives a float64, which from NumPy 2 on makes the whole result float64.
    return query @ key.T / np.sqrt(key.shape[-1])
