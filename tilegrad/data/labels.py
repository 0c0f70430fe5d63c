"""Labels as people type them, and a share of each class to test on."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import numpy as np

from .limits import MOST_CLASSES

GAPS = ("", "?", "na", "n/a", "#n/a", "nan", "null")  # what stands for a value that is missing
_BLANKS = ("", "nan")  # those of them that are never a class

HELD_OUT = 0.2


def tidy(text: str) -> str:
    """Without stray spaces, and with one way to write an accent."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def key_of(text: str) -> str:
    """What the spellings of one name share: `Cat` and ` cat`, or `1` and `1.0`."""
    key = unicodedata.normalize("NFKC", tidy(text)).casefold()
    whole, point, fraction = key.partition(".")
    return whole if point and whole.lstrip("-").isdecimal() and not fraction.strip("0") else key


def some(names: Iterable[object], most: int = 8) -> str:
    """A list for a message."""
    names = [str(name) for name in names]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:200] for name in names[:most]) + more


class Labels(NamedTuple):
    """A text for each sample, as its place in a list of the different ones."""

    spellings: list[str]
    places: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Labels":
        distinct, places = np.unique(values, return_inverse=True)
        texts = (x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in distinct)
        return cls([*texts], places)

    def take(self, rows: np.ndarray) -> "Labels":
        return Labels(self.spellings, self.places[rows])

    def texts(self) -> list[str]:
        return [self.spellings[place] for place in self.places.tolist()]

    def by_key(self, gaps: Sequence[str] = GAPS) -> dict[str, Counter[str]]:
        """How often each name is there, in each of its spellings. Gaps are left out."""
        found: dict[str, Counter[str]] = defaultdict(Counter)
        for spelling, count in zip(self.spellings, np.bincount(self.places).tolist(), strict=False):
            if count and (key := key_of(spelling)) not in gaps:
                found[key][tidy(spelling)] += count
        return found

    def numbered(self, names: Sequence[str]) -> np.ndarray:
        """Each sample's place among `names`: -1 if it is not there, and NaN for a gap."""
        known = dict.fromkeys(GAPS, np.nan) | {key_of(name): i for i, name in enumerate(names)}
        exact = {name: i for i, name in enumerate(names)}
        found = [exact.get(tidy(x), known.get(key_of(x), -1)) for x in self.spellings]
        return np.array(found, float)[self.places]


def find_classes(where: str, labels: Labels, exact: bool, notes: list[str]) -> list[str]:
    """The classes in sorted order, each under its commonest spelling, unless all are `exact`."""
    present = labels.by_key(_BLANKS)
    groups = [group for key, group in present.items() if exact or key not in GAPS]
    if exact:
        groups = [Counter({name: n}) for group in groups for name, n in group.items()]
    if len(groups) > MOST_CLASSES:
        raise ValueError(f"{where} has {len(groups):,} classes, and the limit is {MOST_CLASSES:,}")
    counts = {max(sorted(group), key=group.__getitem__): group.total() for group in groups}
    if len(counts) < 2:
        has = f"only the label {some(counts)}" if counts else "no labels"
        raise ValueError(f"{where} has {has}, so there is nothing to learn")
    if mixed := [" = ".join(sorted(group)) for group in groups if len(group) > 1]:
        notes.append(f"taken for one class: {some(mixed)} (--exact-labels keeps them apart)")
    if not exact and (lost := sorted(x for key in GAPS for x in present.get(key, ()))):
        notes.append(f"taken for empty labels: {some(lost)} (--exact-labels makes them classes)")
    if lone := sorted(name for name, count in counts.items() if count == 1):
        notes.append(f"classes with only one sample, too few to learn and test: {some(lone)}")
    try:
        return sorted(counts, key=Decimal)
    except InvalidOperation:
        return sorted(counts)


def hold_out(y: np.ndarray, seed: int, classes: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on and to test on, with the same share of each class or range of values."""
    rng = np.random.RandomState([*divmod(seed % 2**64, 2**32)])  # the same in every NumPy
    order = rng.permutation(len(y))
    order = order[np.argsort(y[order], kind="stable")]
    # In the order of the targets, one row of every few is held out.
    stride = round(1 / HELD_OUT)
    picks = np.arange(0, len(y), stride)
    picks += rng.randint(stride, size=1 if classes else len(picks))
    held = np.zeros(len(y), bool)
    held[order[picks[picks < len(y)]]] = True
    if classes:
        held &= np.bincount(y)[y] > 1
    if not held.any() or (~held).sum() < 2:
        raise ValueError(f"{len(y)} samples are too few to hold some out: name others with --test")
    return np.flatnonzero(~held), np.flatnonzero(held)
