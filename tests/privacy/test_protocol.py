"""Secure aggregation on plain vectors, with an honest server and with one that cheats."""

import itertools
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from Crypto.Cipher import ChaCha20

from fedquad_flwr.privacy import masks
from fedquad_flwr.privacy.keys import SiteKey, derive
from fedquad_flwr.privacy.ledger import Ledger
from fedquad_flwr.privacy.masks import Terms
from fedquad_flwr.privacy.participant import Participant, Question
from fedquad_flwr.privacy.pins import Refused, majority
from fedquad_flwr.privacy.transcript import Transcript

LENGTH = 6
QUESTION = Question("round 1", "basis", "content")


def make_sites(folder, count):
    keys = {name: SiteKey(name.encode() * 32) for name in "abcdefg"[:count]}
    roster = {name: key.public for name, key in keys.items()}
    return {
        name: Participant(key, Ledger(folder / f"{name}.db"), roster, "run")
        for name, key in keys.items()
    }


class Sum:
    """The server's part, written plainly."""

    def __init__(self, sites, asked=None, dealt=()):
        self.sites, self.roster = sites, sites["a"].roster
        self.dealt = {n: dict(dealt).get(n) or sites[n].deal() for n in asked or sites}
        offers = {name: each.offer for name, each in self.dealt.items()}
        self.terms = Terms(run="run", roster=self.roster, offers=offers, fields={"x": (LENGTH,)})
        self.plain, self.masked, self.receipts = {}, {}, {}

    def mask(self, names, question=QUESTION, fewest=0):
        for name in names:
            self.plain[name] = np.random.default_rng(ord(name)).integers(-(2**60), 2**60, LENGTH)
            vector = self.masked[name] = self.plain[name].copy()
            self.receipts[name] = self.sites[name].mask(vector, self.terms, question, fewest)
        return self

    def of(self, survivors):
        return {name: self.receipts[name] for name in survivors}

    def confirm(self, names, survivors):
        return {name: self.sites[name].confirm(self.of(survivors)) for name in names}

    def reveal(self, name, survivors, signatures=()):
        sealed = {owner: each.shares[name] for owner, each in self.dealt.items()}
        return self.sites[name].reveal(self.of(survivors), dict(signatures), sealed)

    def open(self, survivors, confirming=None, revealing=None):
        signatures = self.confirm(confirming or survivors, survivors)
        shares = [self.reveal(name, survivors, signatures) for name in revealing or survivors]
        self.seeds = {
            owner: masks.combine([each[owner] for each in shares]) for owner in self.dealt
        }
        total = sum(self.masked[name] for name in survivors)
        context = self.receipts[survivors[0]].context
        masks.remove_masks(total, self.terms, context, survivors, self.seeds)
        return total


@pytest.mark.parametrize("seed", range(12))
def test_the_sum_is_that_of_those_who_masked_whoever_drops_out_when(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sites = make_sites(tmp_path, 2 + seed % 6)
    stages, needed = [list(sites)], majority(sites["a"].roster)
    for _ in range(4):
        count = max(needed, len(stages[-1]) - rng.integers(2))
        stages.append(sorted(map(str, rng.choice(stages[-1], count, replace=False))))
    _, asked, masked, confirming, revealing = stages
    each = Sum(sites, asked).mask(masked)
    assert (each.open(masked, confirming, revealing) == sum(each.plain.values())).all()
    assert not any((each.masked[name] == each.plain[name]).any() for name in masked)


def test_a_mask_is_the_chacha20_stream_of_another_library():
    vector = np.zeros(masks.BLOCK + 5, np.int64)
    masks.add_own_mask(vector, b"seed", "context", "a", 1)
    cipher = ChaCha20.new(key=derive(b"seed", "own mask", "context", "a"), nonce=bytes(8))
    assert vector.tobytes() == cipher.encrypt(bytes(vector.nbytes))


def test_a_late_reply_keeps_its_own_mask(tmp_path):
    each = Sum(make_sites(tmp_path, 3)).mask("ab")
    each.open(["a", "b"])
    late = each.mask("c").masked["c"]
    context, others = each.receipts["c"].context, {n: each.terms.offers[n] for n in "ab"}
    pair_masks = np.zeros(LENGTH, np.int64)
    key = masks.mask_key(each.seeds["c"], "run", "c")
    masks.add_pair_masks(pair_masks, key, context, "c", others)
    assert not (late - pair_masks == each.plain["c"]).any()
    for name in "ab":
        with pytest.raises(Refused, match="another set of sites"):
            each.reveal(name, "abc")
    assert len([each.reveal("c", "abc")]) < majority(each.roster)


@pytest.mark.parametrize(("count", "trials"), [(3, None), (4, 12), (5, 12)])
def test_no_story_about_who_survived_opens_two_sets(tmp_path, count, trials):
    """Each site is told its own story. The server then uses every signature that it got."""
    names = "abcde"[:count]
    sets = [
        s for size in range(count // 2 + 1, count + 1) for s in itertools.combinations(names, size)
    ]
    stories = list(itertools.product(*([s for s in sets if name in s] for name in names)))
    picked = np.random.default_rng(0).permutation(len(stories))[:trials]
    for trial, story in enumerate([(sets[-1],) * count, *(stories[at] for at in picked)]):
        (tmp_path / str(trial)).mkdir()
        each = Sum(make_sites(tmp_path / str(trial), count)).mask(names)
        signatures = {n: each.confirm(n, told)[n] for n, told in zip(names, story, strict=True)}
        shares = Counter()
        for name, told in zip(names, story, strict=True):
            with suppress(Refused):
                shares.update((s, s in told) for s in each.reveal(name, told, signatures))
        recovered = {seed for seed, found in shares.items() if found > count // 2}
        # It has all of one set's seeds or none at all, and never both seeds of a site.
        assert len(recovered) == len(dict(recovered)) and len(recovered) in (0, count)
        assert recovered or trial


def test_a_query_is_opened_for_one_set_even_with_fresh_keys(tmp_path):
    Sum(make_sites(tmp_path, 3)).mask("abc").open(list("abc"))
    restarted = make_sites(tmp_path, 3)
    with pytest.raises(Refused, match="another set of sites"):
        Sum(restarted, "ab").mask("ab").open(list("ab"))
    Sum(restarted).mask("abc").open(list("abc"))
    Sum(restarted, "ab").mask("ab", QUESTION._replace(query="round 2")).open(list("ab"))


def test_no_offer_serves_twice(tmp_path):
    sites = make_sites(tmp_path, 3)
    first = Sum(sites).mask("ab")
    first.open(["a", "b"])  # which shows the server the mask key of c, who knows nothing of it
    with pytest.raises(Refused, match="not its latest"):
        first.mask("a")
    with pytest.raises(Refused, match="used before"):
        Sum(sites, dealt={"c": first.dealt["c"]}).mask("a")


def test_a_site_that_was_asked_something_else_is_in_no_sum_with_the_others(tmp_path):
    each = Sum(make_sites(tmp_path, 3)).mask("a").mask("bc", QUESTION._replace(content="lr=0"))
    with pytest.raises(Refused, match="'a' has not masked for this sum"):
        each.reveal("b", "abc")


def test_too_few_sites_are_refused_before_and_after_masking(tmp_path):
    sites = make_sites(tmp_path, 5)
    with pytest.raises(Refused, match="3 sites or more"):
        Sum(sites, "ab").mask("a")
    each = Sum(sites).mask("a", fewest=5).mask("bcde")
    with pytest.raises(Refused, match="only for 3 sites or more"):
        each.confirm("b", "bc")
    with pytest.raises(Refused, match="only for 5 sites or more"):  # b stands up for a
        each.confirm("b", "abcd")
    with pytest.raises(Refused, match="too few sites have confirmed"):
        each.reveal("b", "bcd", each.confirm("bc", "bcd"))


def test_keys_and_shares_that_the_server_makes_up_are_refused(tmp_path):
    sites, key = make_sites(tmp_path, 3), SiteKey(b"the server's")
    roster = sites["a"].roster
    impostor = Participant(key, Ledger(tmp_path / "x.db"), roster | {"c": key.public}, "run")
    with pytest.raises(Refused, match="key for 'c' that no pinned site has signed"):
        Sum(sites, dealt={"c": impostor.deal()}).mask("a")
    each = Sum(sites).mask("abc")
    each.dealt["b"] = each.dealt["c"]
    with pytest.raises(Refused, match="shares from 'b' are missing or forged"):
        each.reveal("a", "abc")


def test_a_wrong_share_gives_an_error_and_no_sum(tmp_path):
    each = Sum(make_sites(tmp_path, 3)).mask("ab")
    total = each.open(["a", "b"])
    for site in "ac":
        with pytest.raises(Refused, match=f"shares of '{site}'"):
            masks.remove_masks(total, each.terms, "", "ab", each.seeds | {site: bytes(16)})


def test_a_site_checks_a_transcript(tmp_path):
    each = Sum(make_sites(tmp_path, 3)).mask("ab")
    total = each.open(["a", "b"])
    transcript = Transcript(
        terms=each.terms, content="content", receipts=each.receipts,
        vectors={name: vector.tobytes().hex() for name, vector in each.masked.items()},
        seeds={name: seed.hex() for name, seed in each.seeds.items()},
    )  # fmt: skip
    assert (transcript.total(each.roster, "basis") == total).all()
    raised = transcript.vectors | {"a": (each.masked["a"] + 5).tobytes().hex()}
    for changed, roster, basis in [
        (transcript.model_copy(update={"vectors": raised}), each.roster, "basis"),
        (transcript, each.roster, "another seed"),
        (transcript, each.roster | {"b": SiteKey(b"another").public}, "basis"),
    ]:
        with pytest.raises(Refused):
            changed.total(roster, basis)
