"""Looking over the prior again, for a region that annealing has lost or never saw."""

from typing import TYPE_CHECKING

import numpy as np

from pymc_moments.numerics.distances import MAD_TO_SD, euclidean
from pymc_moments.numerics.mixture import blend
from pymc_moments.numerics.proposals import around, defended

if TYPE_CHECKING:
    from pymc_moments.population.smc import Annealer

MOST_SEARCHES = 3
# Hits are one-sided if their mean gap is this share of their mean distance.
ONE_SIDED = 0.8


class Search:
    """Adds rounds to an annealer whose hits all lie to one side of the data.

    They do that on a noisy plateau, and in a prior's spike when the data come from its slab.
    """

    def __init__(self, annealer: "Annealer") -> None:
        self.annealer = annealer
        self.count = 0

    def run_if_one_sided(self) -> bool:
        """Search if that is called for and affordable, and tell whether it was done."""
        run = self.annealer
        if self.count == MOST_SEARCHES or run.affordable < 40 * run.size or not self._one_sided():
            return False
        self.count += 1
        learning = [lik for lik in run.abc.values() if lik.learns_scale]
        for likelihood in learning:  # these rounds are no basis for a scale
            likelihood.learns_scale = False
        run.proposal = broad = run.group.broad
        run.add_round(min(60 * run.size, run.affordable // 8))
        for _ in range(2):
            distances = sum(run.particles.scores[index].min(axis=1) for index in run.abc)
            nearest = run.particles.points[np.argsort(distances)[:6]]
            near = blend([around(nearest, run.bulk), around(nearest, broad.widened(10))], [1, 1])
            run.proposal = defended(near, broad)
            run.add_round(min(10 * run.size, run.affordable // 8))
        for likelihood in learning:
            likelihood.learns_scale = True
        run.refit()
        return True

    def _one_sided(self) -> bool:
        run = self.annealer
        for index, likelihood in run.abc.items():
            scores = run.particles.scores[index]
            log_kernel = likelihood.log_value(scores, run.widths[index])
            hits = log_kernel > np.sort(log_kernel)[-min(run.size, len(log_kernel))] - 1
            nearest = run.particles.outcomes[index][hits, scores[hits].argmin(axis=1)]
            gaps = (nearest - likelihood.observed) / likelihood.scale
            centre = np.median(gaps, axis=0)
            if (np.abs(centre) > 3 * MAD_TO_SD * np.median(np.abs(gaps - centre), axis=0)).any():
                return True
            if np.linalg.norm(centre) > ONE_SIDED * np.median(euclidean(gaps)):
                return True
        return False
