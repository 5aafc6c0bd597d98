"""What a run answered after every task, and the compact file that holds it beside the run's JSON."""

import io
from typing import NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

NOT_SCORED = -1  # the prediction for a row whose class had not arrived
_STEPS = 1000  # confidences are kept to three decimals


class TaskPredictions(NamedTuple):
    """Rows and classes are numbered as in the cache."""

    classes: NDArray[np.int32]  # [tasks, test rows]
    confidences: NDArray[np.float64]  # [tasks, test rows]: the softmax of the method's logits, at that class

    def packed(self) -> bytes:
        """Return the file. A row's answers lie side by side, since they seldom change and so compress well."""
        with h5py.File(stream := io.BytesIO(), "w", libver=("v110", "v110")) as file:  # 6 kB less than the default
            thousandths = np.rint(self.confidences * _STEPS).astype(np.uint16)
            for name, array in ("classes", self.classes.T), ("confidences", thousandths):
                file.create_dataset(name, data=array, chunks=array.shape, shuffle=True, compression="gzip")
        return stream.getvalue()

    @classmethod
    def unpacked(cls, content: bytes) -> "TaskPredictions":
        with h5py.File(io.BytesIO(content), "r") as file:
            return cls(file["classes"][()].T, file["confidences"][()] / _STEPS)
