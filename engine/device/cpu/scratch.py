"""Lays out a program's arrays. Those whose lives do not overlap share memory, and stay in cache."""

import re
from collections import defaultdict

_MENTION = re.compile(r"\bt->(a\d+)")


def _lives(lines: list[str]) -> dict[str, tuple[int, int]]:
    """Each array's first and last line. A block may be a loop, so a life leaves none half way."""
    ends: dict[int, int] = {}  # of the blocks, by their first lines
    mentions: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    blocks: tuple[int, ...] = ()
    for number, line in enumerate(lines):
        ends[number] = number
        for name in _MENTION.findall(line):
            mentions[name].append((*blocks, number))
        if line.endswith("{"):
            blocks = (*blocks, number)
        elif line.lstrip() == "}":
            ends[blocks[-1]], blocks = number, blocks[:-1]
    lives = {}
    for name, paths in mentions.items():
        parted = (pair for pair in zip(paths[0], paths[-1], strict=False) if pair[0] != pair[1])
        first, last = next(parted, paths[0][-1:] * 2)
        lives[name] = first, ends[last]
    return lives


def laid_out(lines: list[str], arrays: dict[str, tuple[str, int]]) -> tuple[str, str]:
    """The members of `struct tiles`, and the body that uses them, from types and sizes by name."""
    busy_until: dict[tuple[str, int], dict[str, int]] = defaultdict(dict)
    homes = {}
    for name, (first, last) in sorted(_lives(lines).items(), key=lambda item: item[1]):
        alike = busy_until[arrays[name]]
        homes[name] = next((home for home, until in alike.items() if until < first), name)
        alike[homes[name]] = last
    # The padding keeps arrays from falling on the same cache sets.
    members = [
        f"_Alignas(64) {kind} {home}[{size} + 16];"
        for (kind, size), alike in busy_until.items()
        for home in alike
    ]
    return "\n  ".join(members), _MENTION.sub(lambda x: f"t->{homes[x[1]]}", "\n".join(lines))
