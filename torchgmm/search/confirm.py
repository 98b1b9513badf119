"""More starts around the leading fit, for as long as only one start has reached it."""

import numpy as np
import torch

from torchgmm.em.batch import FitBatch, concatenate, shared_starts
from torchgmm.search import config
from torchgmm.search.candidates import Candidates
from torchgmm.search.moves import Move, apply_moves, merge_order


def _shuffled(candidates: Candidates, place: int, rng: np.random.Generator) -> FitBatch:
    """A fit's own clusters, with some rows dealt out afresh. In many columns, rows cling to where they started."""
    source, family, fit = candidates.source, candidates.options.family, candidates.fits.select(np.array([place]))
    [spec], p = fit.layout.specs, family.finished(fit.layout, fit.parameters)
    own = (family.log_prob(p, source.rows().x.nan_to_num()) + p.weight.log()).argmax(1).cpu().numpy()
    shares = np.linspace(*config.SHUFFLED_SHARES, config.SHUFFLED_STARTS)[:, None]
    shape = len(shares), len(own)
    labels = torch.as_tensor(np.where(rng.random(shape) < shares, rng.choice(own, shape), own), device=source.device)
    ks = [spec.k] * len(labels)
    starts = shared_starts([spec], family.group_statistics(source, candidates.specs, labels, ks), ks)
    starts.records["noise_odds"] = fit.records["noise_odds"]
    return starts


def _moves(candidates: Candidates, places: list[int]) -> list[Move]:
    """Any merge or split of these fits, and both at once."""
    fits, specs = candidates.fits, {(spec.model, spec.k): spec for spec in candidates.specs}
    near, moves = merge_order(candidates.options.family, fits), []
    for place in places:
        model, k, _ = own = fits.layout.specs[place]
        splits = [(j, direction) for j in range(k) for direction in range(min(candidates.source.d, 2))]
        moves += [Move(own, place, pair, split) for pair in near[place] for split in splits if split[0] not in pair]
        if k > 2 and (below := specs.get((model, k - 1))):
            moves += [Move(below, place, (first, second)) for second in range(k) for first in range(second)]
        if above := specs.get((model, k + 1)):
            moves += [Move(above, place, split=split) for split in splits]
    return moves


def confirm_leader(candidates: Candidates) -> None:
    """Go on until another start reaches the best cell's fit, or a few rounds in a row find nothing better."""
    source, family, idle = candidates.source, candidates.options.family, 0
    dear = int(candidates.standings.dearness**0.5)  # a round on a dear table counts as this many
    rng = np.random.default_rng([candidates.options.seed, 1])
    for _ in range(config.CONFIRMING_ROUNDS):
        scores, fits = candidates.scores(), candidates.fits
        leading = (-scores).argsort(kind="stable")[: config.LEADERS.parents]
        places = candidates.place[leading[np.isfinite(scores[leading])]].tolist()
        if not places or fits.layout.sizes[places[0]] == 1 or fits.records["n_best_starts"][places[0]] > 1:
            return
        candidates.complete_statistics(np.array(places))
        starts = [_shuffled(candidates, place, rng) for place in places if fits.layout.sizes[place] > 1]
        if moves := _moves(candidates, places):
            chosen = [moves[move] for move in rng.permutation(len(moves))[: config.CONFIRMING_MOVES]]
            starts.append(apply_moves(source, family, fits, chosen, source.variance.new_empty(0, source.d)))
        candidates.run_starts(concatenate(starts), config.LEADERS.run)
        candidates.run_to_convergence()
        idle = 0 if candidates.scores().max() > scores.max() + config.EVERY_CELL.progress else idle + dear
        if idle >= config.IDLE_ROUNDS:
            return
