"""A site's key, and the list of sites that it keeps to."""

import re

import pytest
from cryptography.exceptions import InvalidTag

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.privacy.keys import SiteKey, fingerprint
from fedquad_flwr.privacy.pins import Refused, majority, pin, pinned

KEYS = {name: SiteKey(name.encode()).public for name in "abcx"}
FIRST = {name: KEYS[name] for name in "abc"}


def test_a_key_is_made_once_and_kept_private(tmp_path):
    path = tmp_path / "home/site.key"
    assert SiteKey.at(path).public == SiteKey.at(path).public != SiteKey.at(tmp_path / "b").public
    assert path.stat().st_mode & 0o077 == path.parent.stat().st_mode & 0o077 == 0
    path.write_text(path.read_text()[:10])
    with pytest.raises(FedQuadError, match=r"site\.key is damaged"):
        SiteKey.at(path)


def test_a_majority_is_more_than_half_and_at_least_two():
    assert [majority(dict.fromkeys(range(n))) for n in range(1, 7)] == [2, 2, 2, 3, 3, 4]


@pytest.mark.parametrize(
    ("shown", "words"),
    [
        (FIRST | {"c": KEYS["x"]}, "another key for 'c'"),
        (FIRST | {"x": KEYS["x"]}, "new: 'x'"),
        ({name: KEYS[name] for name in "ab"}, "gone: 'c'"),
    ],
)
def test_a_change_needs_the_operators_word(tmp_path, caplog, shown, words):
    pin(tmp_path, FIRST, KEYS["a"], None, False)
    assert re.search(r"by phone: (\w{4}-){4}\w{4}$", caplog.text, re.MULTILINE)
    for approved in (None, fingerprint(FIRST)):
        with pytest.raises(Refused, match=words):
            pin(tmp_path, shown, KEYS["a"], approved, False)
    assert pinned(tmp_path) == FIRST
    pin(tmp_path, shown, KEYS["a"], fingerprint(shown).lower().replace("-", " "), False)
    assert pinned(tmp_path) == shown
    with pytest.raises(Refused):
        pin(tmp_path, FIRST, KEYS["a"], fingerprint(shown), False)


def test_a_fingerprint_that_is_given_ahead_holds_for_the_first_list_too(tmp_path):
    with pytest.raises(Refused):
        pin(tmp_path, FIRST | {"c": KEYS["x"]}, KEYS["a"], fingerprint(FIRST), False)
    assert not pinned(tmp_path)


@pytest.mark.parametrize("shown", [{"b": KEYS["b"]}, FIRST | {"x": KEYS["a"]}, FIRST | {"x": "1"}])
def test_a_list_that_makes_no_sense_is_never_pinned(tmp_path, shown):
    with pytest.raises(Refused):
        pin(tmp_path, shown, KEYS["a"], None, True)


def test_a_seal_opens_for_its_reader_alone_and_not_with_its_writers_key():
    writer, reader, other = (SiteKey(bytes([each]) * 32) for each in range(3))
    sealed = writer.seal(b"a share", reader.public, "shares")
    assert reader.unseal(sealed, writer.public, "shares") == b"a share"
    for key, claimed, purpose in (
        (other, writer, "shares"),
        (reader, other, "shares"),
        (reader, writer, "more"),
    ):
        with pytest.raises(InvalidTag):
            key.unseal(sealed, claimed.public, purpose)
    # With lasting keys alone, both seals would have one cipher, and so one body.
    assert writer.seal(b"a share", reader.public, "shares")[64:] != sealed[64:]
