"""Which host keys are well-formed, and which are trusted."""

import base64
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from hypothesis import given
from hypothesis import strategies as st

from broker.ssh import parsing, rules, views
from tests.support.ssh import ED25519, bare, new_host_key

BOOT = datetime(2027, 1, 1, tzinfo=UTC)
GOOD = new_host_key()
ECDSA = {"ecdsa-sha2-nistp256": bare(ec.generate_private_key(ec.SECP256R1()))}
A, B, C = (parsing.parse({ED25519: new_host_key()}) for _ in range(3))
A_AND_MORE = A | parsing.parse(ECDSA)


def see(state, seconds, published, ready=False, proof=False, vouched=None):
    now = BOOT + timedelta(seconds=seconds)
    return rules.judge(state, rules.Evidence(now, BOOT, ready, published, proof, vouched))


def accept(state, keys):
    return rules.accept(state, parsing.fingerprints(keys).values(), "ada", BOOT)


NOTHING = rules.State()
PINNED = see(NOTHING, 10, A, ready=True)


def test_each_known_type_is_taken_with_any_blanks_around_it():
    values = {
        ED25519: GOOD,
        "ssh-rsa": bare(rsa.generate_private_key(65537, 2048)),
        "ecdsa-sha2-nistp384": bare(ec.generate_private_key(ec.SECP384R1())),
        "ecdsa-sha2-nistp521": bare(ec.generate_private_key(ec.SECP521R1())),
        **ECDSA,
    }
    typed = {kind: f" {key}\r\n" for kind, key in values.items()}
    assert parsing.parse(typed) == {kind: f"{kind} {key}" for kind, key in values.items()}


@pytest.mark.parametrize(
    "values",
    [
        {ED25519: f"{GOOD}\n* {ED25519} {GOOD}"},
        {ED25519: f"{GOOD}\n@cert-authority * {ED25519} {GOOD}"},
        {ED25519: f"@revoked * {ED25519} {GOOD}"},
        {ED25519: f"{GOOD} a comment"},
        {ED25519: f"{GOOD[:20]}\n{GOOD[20:]}"},
        {ED25519: f"{GOOD[:20]}*{GOOD[20:]}"},
        {ED25519: f"{GOOD}\0"},
        {ED25519: GOOD[:-4]},
        {ED25519: base64.b64encode(base64.b64decode(GOOD) + b"more").decode()},
        {ED25519: "A" * 300_000},
        {ED25519: ""},
        {"ssh-rsa": GOOD},
        {"ssh-rsa": bare(rsa.generate_private_key(65537, 1024))},
        {f"* {ED25519}": GOOD},
        {"rdp": "3C" * 20, "winrm": "3C" * 20},
    ],
    ids=lambda values: repr(values).replace(GOOD, "KEY")[:14],
)
def test_anything_but_one_key_of_its_type_is_left_out(values):
    assert parsing.parse(values) == {}


@given(st.sampled_from([*ECDSA.items(), (ED25519, GOOD)]), st.data())
def test_a_damaged_key_is_left_out_or_is_still_one_clean_key(key, data):
    kind, text = key
    at = data.draw(st.integers(0, len(text)))
    damaged = text[:at] + data.draw(st.text(max_size=3)) + text[at + data.draw(st.integers(0, 3)) :]
    for line in parsing.parse({kind: damaged}).values():
        first, second = line.split(" ")
        assert (first, base64.b64encode(base64.b64decode(second)).decode()) == (kind, second)


def test_keys_follow_the_guest_until_it_is_ready():
    first = see(NOTHING, 10, A)
    second = see(first, 20, B)
    ready = see(second, 30, C, ready=True)
    assert [(s.keys, bool(s.pinned_at)) for s in (first, second, ready)] == [
        (A, False),
        (B, False),
        (C, True),
    ]


def test_keys_are_pinned_at_five_minutes_even_if_nobody_looked_then():
    young = see(NOTHING, 299, A)
    assert (young.pinned_at, bool(see(young, 300, A).pinned_at)) == (None, True)
    late = see(young, 301, B)
    assert (late.keys, bool(late.changed_at)) == (A, True)


@pytest.mark.parametrize(("old", "new"), [(A, B), (A, A_AND_MORE), (A_AND_MORE, A)])
def test_a_replaced_added_or_removed_key_waits_for_an_operator(old, new):
    changed = see(see(NOTHING, 10, old, ready=True), 20, new)
    assert (changed.keys, bool(changed.changed_at)) == (old, True)
    assert see(changed, 30, new) == changed
    assert see(changed, 30, old).changed_at is None
    accepted = accept(changed, new)
    assert (accepted.keys, accepted.changed_at, accepted.pinned_by) == (new, None, "ada")


def test_deleting_the_attributes_does_not_lift_the_pin():
    emptied = see(PINNED, 20, {})
    assert (emptied.keys, emptied.changed_at) == (A, None)
    assert see(emptied, 30, B).keys == A


def test_an_operator_must_name_every_new_key_and_no_other():
    new = B | parsing.parse(ECDSA)
    for named in (B, C, new | {"other": C[ED25519]}):
        with pytest.raises(rules.Refusal, match="not the host keys"):
            accept(see(PINNED, 20, new), named)
    with pytest.raises(rules.Refusal, match="no changed"):
        accept(PINNED, A)
    assert accept(see(PINNED, 20, A_AND_MORE), parsing.parse(ECDSA)).keys == A_AND_MORE


def test_with_proof_only_what_root_vouched_for_is_served():
    forged = see(NOTHING, 900, B, ready=True, proof=True)
    assert (views.served(forged), forged.pinned_at) == ({}, None)
    proven = see(forged, 901, B, proof=True, vouched=A)
    assert (views.served(proven), proven.proven, proven.changed_at) == (A, True, None)
    assert views.served(see(proven, 902, C, proof=True)) == A
    assert views.served(see(proven, 9000, B, proof=True, vouched=C)) == C
    assert views.served(see(proven, 9000, A, proof=True, vouched={})) == {}


def test_demanding_proof_withholds_an_unproven_pin_and_lifting_the_demand_brings_it_back():
    demanded = see(PINNED, 20, B, proof=True)
    assert (views.served(demanded), demanded.changed_at) == ({}, None)
    lifted = see(demanded, 30, B)
    assert (views.served(lifted), bool(lifted.changed_at)) == (A, True)


_sets = st.sampled_from([{}, A, B, C, A_AND_MORE])
_steps = st.tuples(st.integers(0, 200), _sets, st.booleans(), st.booleans(), st.none() | _sets)


@given(st.lists(_steps | st.just("accept"), max_size=12))
def test_in_any_history_only_root_or_an_operator_changes_a_pin(steps):
    state, seconds, last_vouched = NOTHING, 0, None
    for step in steps:
        before = state
        if step == "accept":
            if state.changed_at:
                state, last_vouched = accept(state, state.published), None
            continue
        pause, published, ready, proof, vouched = step
        seconds += pause
        state = see(before, seconds, published, ready, proof, vouched)

        assert see(state, seconds, published, ready, proof, vouched) == state
        if proof:
            last_vouched = last_vouched if vouched is None else vouched
            assert (views.served(state), state.changed_at) == (last_vouched or {}, None)
        elif state.pinned_at:
            assert bool(state.changed_at) == (published not in ({}, views.served(state)))
        else:
            assert views.served(state) == published
            assert not published or (seconds < 300 and not ready)
        if before.pinned_at and not (proof and vouched is not None):
            assert replace(state, published={}, withheld=False, changed_at=None) == replace(
                before, published={}, withheld=False, changed_at=None
            )
