"""pandas' readers."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv  # noqa: F401


def read(path: Path) -> np.ndarray:
    """The second column, read with the first. pyarrow's engine cannot split at runs of blanks."""
    if path.suffix == ".csv":
        table = pd.read_csv(path, engine="pyarrow")
    else:
        table = pd.read_csv(path, sep=r"\s+", skiprows=1, header=None, usecols=[0, 1])
    return table.iloc[:, 1].to_numpy()
