"""An order of windows that lets their length change in mid-epoch, without any text being read twice."""

from dataclasses import dataclass

import numpy as np

from data_utils.sampling.permutation import permute, shuffle_key


@dataclass(frozen=True)
class BlockOrder:
    """An epoch reads the corpus in shuffled blocks, each of which is `per_block` windows, and then any shorter rest.

    That order of the tokens does not depend on the windows' length. On its own it would put neighbouring windows into
    one batch, so the samples between two `cuts` are shuffled again among themselves. At a cut, exactly a prefix of the
    order has been read, and longer or shorter windows can go on from there. Cuts are sample indices, over all epochs.
    """

    size: int
    blocks: int
    per_block: int
    seed: int
    cuts: tuple[int, ...]

    def windows(self, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The window at each place of each epoch."""
        windows, indices = np.empty_like(places), epochs * self.size + places
        spans = np.searchsorted(self.cuts, indices, side="right")
        for epoch, span in set(zip(epochs.tolist(), spans.tolist(), strict=True)):
            own = (epochs == epoch) & (spans == span)
            windows[own] = self._in_block_order(epoch, self._shuffled_within_span(epoch, span, places[own]))
        return windows

    def _shuffled_within_span(self, epoch: int, span: int, places: np.ndarray) -> np.ndarray:
        """Past the last cut, a span ends with its epoch."""
        start = max(0, self.cuts[span - 1] - epoch * self.size) if span else 0
        stop = min(self.size, self.cuts[span] - epoch * self.size) if span < len(self.cuts) else self.size
        keys = np.full(len(places), shuffle_key("span", self.seed, epoch, start), np.uint64)
        return start + permute(places - start, stop - start, keys)

    def _in_block_order(self, epoch: int, places: np.ndarray) -> np.ndarray:
        blocks, within = np.divmod(places, self.per_block)
        if (is_whole := blocks < self.blocks).any():
            keys = np.full(is_whole.sum(), shuffle_key("blocks", self.seed, epoch), np.uint64)
            blocks[is_whole] = permute(blocks[is_whole], self.blocks, keys)
        return blocks * self.per_block + within
