"""`bio_allowed` against the encodings of all segmentations."""

import json
import pickle
from itertools import combinations, pairwise, product

import numpy as np
import pytest

torch = pytest.importorskip("torch")
fyt = pytest.importorskip("fysolve.torch")

# The prefixes of a span, from its length and whether it directly follows a span of its type.
ENCODERS = {
    "IO": lambda length, is_adjacent: "I" * length,
    "IOB1": lambda length, is_adjacent: "IB"[is_adjacent] + "I" * (length - 1),
    "IOB2": lambda length, is_adjacent: "B" + "I" * (length - 1),
    "BIOE": lambda length, is_adjacent: "B" + "I" * (length - 2) + "E" * (length > 1),
    "BIOES": lambda length, is_adjacent: "S" if length == 1 else f"B{'I' * (length - 2)}E",
    "BILOU": lambda length, is_adjacent: "U" if length == 1 else f"B{'I' * (length - 2)}L",
    "BMES": lambda length, is_adjacent: "S" if length == 1 else f"B{'M' * (length - 2)}E",
}


def encode_segmentations(scheme, n, suffixes, outside=("O",), previous=None):
    if n == 0:
        yield ()
        return
    for name, rest in product(outside, encode_segmentations(scheme, n - 1, suffixes, outside)):
        yield name, *rest
    for length, suffix in product(range(1, n + 1), suffixes):
        span = [prefix + suffix for prefix in ENCODERS[scheme](length, suffix == previous)]
        for rest in encode_segmentations(scheme, n - length, suffixes, outside, suffix):
            yield *span, *rest


def enumerate_allowed(names, n, **options):
    transitions, start, end = (part.tolist() for part in fyt.bio_allowed(names, **options))
    return {
        tuple(names[index] for index in indices)
        for indices in product(range(len(names)), repeat=n)
        if start[indices[0]]
        and end[indices[-1]]
        and all(transitions[a][b] for a, b in pairwise(indices))
    }


@pytest.mark.parametrize("scheme", ENCODERS)
@pytest.mark.parametrize(
    "suffixes, outside",
    [(["-PER", "-WORK-OF-ART"], ["O", "[PAD]"]), (["_a", "_b"], ["<s>"]), ([""], [])],
)
def test_allowed_sequences_are_the_encoded_segmentations(scheme, suffixes, outside):
    names = sorted(set().union(*encode_segmentations(scheme, 4, suffixes, outside)))
    options = {"scheme": "IOB1"} if scheme == "IOB1" else {}
    for n in range(1, 5):
        expected = set(encode_segmentations(scheme, n, suffixes, outside))
        assert enumerate_allowed(names, n, **options) == expected


def test_every_tag_of_an_incomplete_tag_set_is_usable():
    complete = [f"{prefix}-{entity_type}" for prefix in "BIES" for entity_type in "ab"]
    for size in range(1, 9):
        for subset in combinations(complete, size):
            names = ["O", *subset]
            assert set().union(*enumerate_allowed(names, 3)) == set(names)


def test_type_without_b_allows_iob1_and_iob2_data():
    names = ["O", "I-PER", "B-LOC", "I-LOC"]
    for scheme in ("IOB1", "IOB2"):
        sequences = encode_segmentations(scheme, 4, ["-PER", "-LOC"])
        assert {y for y in sequences if "B-PER" not in y} <= enumerate_allowed(names, 4)
    expected = {
        tuple(name.replace("B-PER", "I-PER") for name in y)
        for y in encode_segmentations("IOB2", 4, ["-PER", "-LOC"])
    }
    assert enumerate_allowed(names, 4, scheme="IOB2") == expected


def test_word_piece_tags_may_interrupt_a_span():
    allowed = enumerate_allowed(["O", "B-a", "I-a", "X", "[CLS]", "[SEP]"], 5)
    assert ("[CLS]", "B-a", "X", "I-a", "[SEP]") in allowed
    assert ("[CLS]", "I-a", "X", "I-a", "[SEP]") not in allowed


def test_dicts_in_any_order_equal_the_list():
    names = ["<pad>", "O", *(f"{prefix}-{kind}" for kind in "abc" for prefix in "BILU")]
    id2label = {index: names[index] for index in np.random.default_rng(0).permutation(14).tolist()}
    label2id = {name: np.int64(index) for index, name in id2label.items()}
    for tags in (id2label, json.loads(json.dumps(id2label)), label2id, np.array(names)):
        torch.testing.assert_close(fyt.bio_allowed(tags), fyt.bio_allowed(names))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ([["O", "PER"]], ValueError, "got 'PER'"),
        ([{0: "LABEL_0"}], ValueError, "got 'LABEL_0'"),
        ([{1: "O", 2: "B"}], ValueError, r"0 to 1, got \[1, 2\]"),
        ([{"O": 0, "B": 0}], ValueError, r"0 to 1, got \[0, 0\]"),
        ([{"O", "B"}], TypeError, "unordered set"),
        ([[0, 1]], TypeError, "strings, got 0"),
        ([["O", "B"], "BIO2"], ValueError, "got 'BIO2'"),
        ([["B", "E"], "IOB2"], ValueError, "scheme must be None"),
    ],
)
def test_invalid_tags_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        fyt.bio_allowed(*arguments)


def test_allowed_keeps_its_pickle_path():
    assert pickle.loads(b"cfysolve.torch._crf\nAllowed\n.") is type(fyt.bio_allowed(["O"]))
