"""The transition constraints of span tagging schemes, inferred from the tag names."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Literal, NamedTuple

from fysolve.torch._crf import Allowed
from fysolve.torch._tensors import as_tensor

type TagNames = Iterable[str] | Mapping[int, str] | Mapping[str, str] | Mapping[str, int]

_SPAN_TAG = re.compile(r"([BIESLUM])(?:[-_](.*))?", re.IGNORECASE)
_OUTSIDE_TAG = re.compile(r"O|_*PAD_*|\[.+\]|<.+>|@@.+@@|__.+__", re.IGNORECASE)
_BIOES_PREFIXES = {"M": "I", "L": "E", "U": "S"}


class _Tag(NamedTuple):
    prefix: str  # B, I, O, E or S; X for a word piece
    entity_type: str | None = None


def bio_allowed(tags: TagNames, scheme: Literal["IOB1", "IOB2"] | None = None) -> Allowed:
    """Return the `allowed` argument that restricts a `CRF` to well-formed spans.

    Parameters
    ----------
    tags : sequence of str, or dict
        The tag names in index order, an `id2label` dict with integer or string keys, or a
        `label2id` dict. A name is `O`, or a prefix with an optional entity type, such as `B-PER`.
        Special tags (`[PAD]`, `<s>`, `PAD`, `__PAD__`, `@@PADDING@@`) count as `O`. `X`, the tag
        of a word piece, may precede and follow every tag.
    scheme : {"IOB1", "IOB2"}, optional
        The variant of a tag set with the prefixes `B` and `I`. By default it is IOB2, unless an
        entity type has `I` and no `B`, as in CoNLL-2003. Then the sequences of both are allowed.

    Returns
    -------
    Allowed
        Boolean tensors: `transitions` of shape (m, m), and `start` and `end` of shape (m,).

    Raises
    ------
    ValueError
        If a name belongs to no scheme, if the indices of a dict are not 0 to m - 1, or if
        `scheme` does not apply to the tags.
    TypeError
        If `tags` is a set, or a name is not a string.

    Notes
    -----
    =======================  ===============================================================
    Scheme                   Constraint, within one entity type
    =======================  ===============================================================
    IO, IOE                  None.
    BIO, also called IOB2    `I` follows `B` or `I`.
    IOB1                     `B` follows `B` or `I`.
    BIOES, BILOU, BMES       A span is `S`, or `B`, any number of `I`, and `E`. `L` means
                             `E`, `U` means `S`, and `M` means `I`.
    =======================  ===============================================================

    A constraint that needs a missing tag is dropped, so every tag occurs in an allowed sequence:
    a type without `B` may start with any of its tags, and one without `E` may end with any. If no
    type has `S`, a single `B` is a span.

    Examples
    --------
    >>> bio_allowed(["O", "B-PER", "I-PER"]).transitions.int()
    tensor([[1, 1, 0],
            [1, 1, 1],
            [1, 1, 1]], dtype=torch.int32)
    >>> bio_allowed({"1": "B-PER", "2": "L-PER", "3": "U-PER", "0": "[PAD]"}).end
    tensor([ True, False,  True,  True])
    """
    parsed = [_parse_tag(name) for name in _list_names(tags)]
    needs_predecessor, needs_successor = _find_constrained_tags(set(parsed), scheme)

    def is_allowed(previous: _Tag, current: _Tag) -> bool:
        if "X" in (previous.prefix, current.prefix):
            return True
        is_adjacent = previous.entity_type == current.entity_type and previous.prefix in "BI"
        if previous in needs_successor:
            return is_adjacent and current.prefix in "IE"
        return is_adjacent or current not in needs_predecessor

    return Allowed(
        as_tensor([[is_allowed(previous, current) for current in parsed] for previous in parsed]),
        as_tensor([tag not in needs_predecessor for tag in parsed]),
        as_tensor([tag not in needs_successor for tag in parsed]),
    )


def _find_constrained_tags(tags: set[_Tag], scheme: str | None) -> tuple[set[_Tag], set[_Tag]]:
    """Return the tags that cannot start a span, and the tags that cannot end one."""

    def select_tags(prefixes: str, required_prefix: str) -> set[_Tag]:
        return {
            tag
            for tag in tags
            if tag.prefix in prefixes and _Tag(required_prefix, tag.entity_type) in tags
        }

    if scheme not in (None, "IOB1", "IOB2"):
        raise ValueError(f'scheme must be "IOB1", "IOB2" or None, got {scheme!r}')
    prefixes = {tag.prefix for tag in tags}
    if prefixes & {"E", "S"}:
        if scheme is not None:
            raise ValueError(f"scheme must be None for tags with E, L, S or U, got {scheme!r}")
        unfinished_prefixes = "BI" if "S" in prefixes else "I" if "B" in prefixes else ""
        return select_tags("IE", "B"), select_tags(unfinished_prefixes, "E")
    if scheme == "IOB1":
        return select_tags("B", "I"), set()
    continuations = select_tags("I", "B")
    # IOB2 data has no I without a B. In IOB1 data, I starts the spans of every type.
    may_be_iob1 = scheme is None and continuations != select_tags("I", "I")
    return set() if may_be_iob1 else continuations, set()


def _list_names(tags: TagNames) -> list[object]:
    """Return the tag names in index order."""
    if isinstance(tags, set | frozenset):
        raise TypeError(
            f"tags must be a sequence or a dict, got an unordered {type(tags).__name__}"
        )
    if not isinstance(tags, Mapping):
        return list(tags)
    pairs = [(v, k) if isinstance(v, Integral) else (k, v) for k, v in tags.items()]
    names = {str(index): name for index, name in pairs}
    indices = [str(index) for index in range(len(pairs))]
    if names.keys() != set(indices):
        raise ValueError(
            f"the indices of tags must be 0 to {len(pairs) - 1}, "
            f"got {[index for index, _ in pairs]}"
        )
    return [names[index] for index in indices]


def _parse_tag(name: object) -> _Tag:
    if not isinstance(name, str):
        raise TypeError(f"tags must hold strings, got {name!r}")
    if match := _SPAN_TAG.fullmatch(name):
        prefix = match[1].upper()
        return _Tag(_BIOES_PREFIXES.get(prefix, prefix), match[2] or "")
    if _OUTSIDE_TAG.fullmatch(name):
        return _Tag("O")
    if name == "X":
        return _Tag("X")
    raise ValueError(
        "each of tags must be O, a special tag such as [PAD], or start with B-, I-, E-, S-, L-, "
        f"U- or M-, got {name!r}"
    )
