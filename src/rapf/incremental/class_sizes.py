"""Fair scores for classes with unequal numbers of rows, or none. docs/auto.md explains them, as eq. 7 to 10."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rapf.incremental.moments import centre_of, freedom_of

_ENOUGH_SPARE_ROWS = 20
_PEER_RANGE = 0.1  # classes whose log reliabilities are this far apart are no peers


def fitted_share(counts: Tensor) -> float:
    """Return how far, from 0 to 1, fitted weights replace those that lean on the text. It takes rows to hold out."""
    return min(1.0, float(freedom_of(counts)) / _ENOUGH_SPARE_ROWS)


def row_noise(counts: Tensor, squares: Tensor, total: float, factor: float) -> float:
    """Return the whitened squared distance of a new row from its class's true mean (eq. 7).

    `squares` are the centred means' squared lengths, and `total` is the scatter's trace, both after whitening by a
    covariance that holds `factor` times the scatter.
    """
    if not (freedom := float(freedom_of(counts))):
        return float(squares[counts > 0].mean()) / 2  # single rows cannot tell noise from signal
    learned = total / freedom
    return learned / max(1 - factor * learned, 0.1)  # the whitening was fitted to the learned rows


def are_unequal(counts: Tensor) -> bool:
    return bool(counts.min() < counts.max())


@dataclass(frozen=True, eq=False)
class ClassSizes:
    """What it takes to compare classes whose means are unequally noisy."""

    reliabilities: Tensor  # [classes]: r, which is 1 for the largest class and 0 for one with no rows
    gains: Tensor  # [classes]: of the whitened cosine
    text_gains: Tensor  # [classes]: of the cosine to the text
    mean_length: float  # of a whitened mean of the largest size
    peers: Tensor  # [sizes, classes]: how far, from 0 to 1, each class is a peer of those of each size
    size_of: Tensor  # [classes]: which of the sizes each has

    @staticmethod
    def of(
        counts: Tensor, means: Tensor, text: Tensor | None, scatter: Tensor, precision: Tensor, factor: float
    ) -> "ClassSizes":
        """`precision` is the inverse of a covariance that holds `factor` times the scatter within classes."""
        with_rows = counts > 0
        signal, noise = _signal_and_noise(counts, means, scatter, precision, factor)
        mean_square = signal + noise / float(counts.max())
        reliabilities = torch.where(with_rows, mean_square / (signal + noise / counts), 0)

        # A member's cosine keeps a share of what it would be in the largest class. The text makes up what it can.
        kept = reliabilities.sqrt()
        own_cosine = signal / ((signal + noise) * mean_square) ** 0.5
        own_text_cosine, trust = (1.0, 0.0) if text is None else _text_margin(means, text, with_rows)
        from_text = trust * (1 - kept)
        stray = (1 - reliabilities) / means.shape[1]  # the variance that a mean's noise gives to any row's cosine
        gains = (1 - from_text) * kept / (reliabilities + stray / own_cosine**2)  # about 1 / kept, unless that is noise

        levels, size_of = reliabilities.clamp(min=1e-9).log().unique(return_inverse=True)
        peers = (1 - (levels[:, None] - levels[size_of]).abs() / _PEER_RANGE).clamp(min=0)
        text_gains = from_text * own_cosine / own_text_cosine
        return ClassSizes(reliabilities, gains, text_gains, mean_square**0.5, peers, size_of)

    def corrected(self, cosines: Tensor, text_cosines: Tensor) -> Tensor:
        """Return [rows, classes] whitened cosines that are as high for a small class's members as for any (eq. 8)."""
        return self.gains * cosines + self.text_gains * (text_cosines - text_cosines.mean(dim=1, keepdim=True))

    def fair(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Return logits in which `coarse` gives a class's peers their chance, and `fine` shares it out (eq. 10).

        `fine` is the method's own score, which favours large classes. `coarse` is made of the corrected cosines.
        """
        coarse = coarse.log_softmax(dim=1)
        fine = coarse + self.reliabilities * (fine.log_softmax(dim=1) - coarse)
        return fine + (self._log_totals(coarse) - self._log_totals(fine))[:, self.size_of]

    def _log_totals(self, logits: Tensor) -> Tensor:
        """Return [rows, sizes]: the logarithm of the sum of exp(logit) over the peers of each size."""
        top = logits.amax(dim=1, keepdim=True)
        return ((logits - top).clamp(min=-80).exp() @ self.peers.T).log() + top


def _signal_and_noise(
    counts: Tensor, means: Tensor, scatter: Tensor, precision: Tensor, factor: float
) -> tuple[float, float]:
    """Return whitened squared distances: of a true mean from the centre, and of a new row from its mean (eq. 7)."""
    centred = means - centre_of(counts, means)
    squares = (centred @ precision * centred).sum(dim=1)
    noise = row_noise(counts, squares, float((precision * scatter).sum()), factor)
    signal = float((squares - noise / counts)[counts > 0].mean())
    return max(signal, 0.05 * noise, 1e-6), noise


def _text_margin(means: Tensor, text: Tensor, with_rows: Tensor) -> tuple[float, float]:
    """Return by how much a row's cosine to its own text exceeds that to all, and a trust from 0 to 1 in it (eq. 9)."""
    cosines = means @ text.T
    cosines = cosines - cosines.mean(dim=1, keepdim=True)
    margin = max(float(cosines.diagonal()[with_rows].mean()), 1e-6)
    return margin, margin**2 / (margin**2 + float(cosines[with_rows].square().mean()) + 1e-6)
