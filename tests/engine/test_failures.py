"""The failures that need attention: their count, their causes, and dismissing them."""

import json
import random
from collections import Counter

import pytest

import duly
from duly import audit
from duly.doctor.examination import examine
from duly.engine.app import runtime_of
from duly.engine.commands import failures
from duly.engine.commands.access import Access
from duly.engine.commands.failures import Selection
from duly.engine.commands.replay import replay_many
from duly.metrics import prometheus
from duly.model.caller import LOCAL
from duly.model.causes import cause_of
from duly.model.states import State
from tests.store.driver import admit, claim, settlement

ACME = duly.Caller("ada", "acme", {"operator"})


def error(message, code="attempt.exception"):
    return json.dumps({"code": code, "message": message}, separators=(",", ":"), ensure_ascii=False)


async def fail(app, message, count=1, state=State.DEAD_LETTERED, type="job", **fields):
    """End so many new operations. Each has its own number in place of any {} in the message."""
    store = await runtime_of(app).store()
    made = await admit(store, count, **{"type": type, "owner": LOCAL.owner, **fields})
    while claims := await claim(store, 1000, [type]):
        await store.settle(
            [
                settlement(it, state, error=error(message.format(it.id)))
                if it.id in made
                else settlement(it)
                for it in claims
            ]
        )
    return made


async def counted(app, caller=LOCAL):
    found, _ = await failures.survey(runtime_of(app), Access.overseeing(caller))
    return [(it.cause and it.error.message[:3], it.count) for it in found]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("E: order 17 of 1,200.50 at 10:15:00", "E: order 90210 of 3 at 9:00:01", True),
        ("E: no cus_NffrFeUfNVHib or ch_3Mx", "E: no cus_QabcdEfghi or ch_9z", True),
        ("E: ada@example.com bounced", "E: bob7@mail.example.org bounced", True),
        (
            "E: 0193a7c2-aaaa-7bbb-8ccc-deadbeefcafe",
            "E: deadbeef-cafe-4abc-9def-aaaaaaaaaaaa",
            True,
        ),
        ("E: API key expired", "E: TLS handshake failed", False),
        ("S3Error: denied", "Ec2Error: denied", False),
        ("KeyError: 'vat_number'", "KeyError: 'tax_number'", False),
        ("E: 订单17失败", "E: 支付17超时", False),
    ],
)
def test_errors_have_one_cause_if_only_ids_and_numbers_differ(one, other, same):
    assert (cause_of(State.FAILED, error(one)) == cause_of(State.FAILED, error(other))) is same


async def test_the_count_is_exact_whatever_is_replayed_dismissed_held_or_purged(app):
    chance, store, waiting = random.Random(22), await runtime_of(app).store(), {}
    await fail(app, "a step", options='{"step":"run"}')
    for _ in range(12):
        state = chance.choice([State.FAILED, State.DEAD_LETTERED])
        made = await fail(app, "é" * chance.randint(190, 500), 3, state)
        waiting |= dict.fromkeys(made, state)
        handle = app.handle(chance.choice(sorted(waiting)))
        await audit.place_hold(app, made[0], "a case")
        await audit.release_hold(app, made[0])
        if (what := chance.randrange(4)) < 2:
            assert [await handle.dismiss("known"), await handle.dismiss("known")] == [True, False]
            assert (await handle.status()).dismissed
        if what in (1, 2):
            replay = await handle.replay(again=waiting[handle.id] is State.FAILED)
            status = await handle.status()
            assert (status.replay_id, status.dismissed) == (replay.id, False)
        if what == 3:
            await audit.erase(app, handle.id, confirm=True)
        del waiting[handle.id]
        counts = {kind.state: count for kind, count in (await store.failure_counts()).items()}
        assert (
            counts
            == Counter(waiting.values())
            == {it.state: it.count for it in await app.failures()}
        )


async def test_a_cause_is_dismissed_with_its_reason_and_metrics_and_doctor_agree(app):
    async def others_say():
        [finding] = [it for it in await examine(app) if it.check == "failures"]
        return [count for _, count in (await prometheus.stock(app)).failures], finding.status

    expired = await fail(app, "key {} expired", 3)
    [tls] = await fail(app, "TLS failed")
    assert await counted(app) == [("key", 3), ("TLS", 1)]
    assert await others_say() == ([4], "warning")
    cause = (await app.failures())[0].cause
    with pytest.raises(duly.Misuse, match="reason"):
        await app.dismiss_all("job", cause=cause, reason=" ")
    assert await app.dismiss_all("job", cause=cause, reason="sent\tby hand", caller="ana") == 3
    entries = await (await runtime_of(app).store()).audit_log()
    assert sorted((it.operation_id, it.action, it.actor, it.data) for it in entries) == [
        (each, "operation.dismissed", "ana", {"reason": "sent by hand"}) for each in expired
    ]
    [replay] = await app.replay_all("job")
    assert (await replay.status()).causation_id == tls
    assert await others_say() == ([], "ok")
    with pytest.raises(duly.WrongState, match="is accepted"):
        await replay.dismiss("known")


async def test_a_flood_is_counted_whole_and_hides_no_other_type(app, monkeypatch):
    monkeypatch.setattr(failures, "GROUPED", 4)
    runtime, seen, after = runtime_of(app), [], None
    await fail(app, "old", type="rare")
    flood = await fail(app, "new", 9)
    assert await counted(app) == [("new", 3), ("old", 1), (None, 6)]
    while after or not seen:
        page, after = await failures.page_of(runtime, Selection("job"), Access(), after, 3)
        seen += [it.id for it in page]
    assert seen == flood[::-1]
    assert len((await failures.replay_all(runtime, Selection("job"), Access())).made) == 9
    assert await counted(app) == [("old", 1)]


async def test_an_operator_with_a_tenant_counts_and_dismisses_only_its_own(app):
    runtime, access = runtime_of(app), Access.overseeing(ACME)
    await fail(app, "why", owner=ACME.owner)
    other, _ = await fail(app, "why", 2, owner=duly.Caller("bob", "other").owner)
    assert await counted(app, ACME) == [("why", 1)]
    with pytest.raises(duly.NotFound):
        await failures.dismiss(runtime, other, access, "known")
    assert await failures.dismiss_all(runtime, Selection("job"), access, "known") == 1
    assert await counted(app) == [("why", 2)]


async def test_an_operator_with_a_tenant_replays_only_its_own(app):
    runtime, access = runtime_of(app), Access.overseeing(ACME)
    await fail(app, "why", owner=ACME.owner)
    others = await fail(app, "why", 2, owner=duly.Caller("bob", "other").owner)
    assert not (await replay_many(runtime, others, access)).made
    assert len((await failures.replay_all(runtime, Selection("job"), access)).made) == 1
    assert await counted(app) == [("why", 2)]


async def test_the_search_for_a_tenants_failures_is_bounded_and_says_so(app, monkeypatch):
    async def complete(caller):
        return (await failures.survey(runtime_of(app), Access.overseeing(caller))).complete

    monkeypatch.setattr(failures, "SEARCHED", 6)
    monkeypatch.setattr(failures, "GROUPED", 4)
    await fail(app, "rare", type="rare", owner=ACME.owner)
    await fail(app, "old", 2, owner=ACME.owner)
    await fail(app, "another's", 3)
    assert (await counted(app, ACME), await complete(ACME)) == ([("old", 2), ("rar", 1)], True)
    await fail(app, "another's")
    assert (await counted(app, ACME), await complete(ACME)) == ([("old", 1), ("rar", 1)], False)
    assert await complete(LOCAL)
