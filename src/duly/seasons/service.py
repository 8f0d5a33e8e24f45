"""`Seasons`: the package's functions, bound to one app as methods."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from duly.engine.app import App, runtime_of
from duly.engine.declare.spec import OperationSpec
from duly.engine.operation import Operation, spec_of
from duly.engine.support.sync import twin
from duly.model.errors import Misuse
from duly.seasons import catalog
from duly.seasons.approvals import deciding, proposals
from duly.seasons.context import SeasonsContext, Validate
from duly.seasons.events import imports, ingest, rulings, shards, withdrawing
from duly.seasons.files import importing
from duly.seasons.providers import reviews
from duly.seasons.providers.port import Provider
from duly.seasons.providers.transfers import TransferSender
from duly.seasons.ranking import sealing, verifying
from duly.seasons.ranking.standings import rank, standings
from duly.seasons.reports import explaining, reconciling
from duly.seasons.rewards import approving, finishing, paying, wallets
from duly.seasons.rewards.money import Adjustment, Entitlement

P = ParamSpec("P")
T = TypeVar("T")


def _method(
    function: Callable[Concatenate[SeasonsContext, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Seasons", P], Coroutine[Any, Any, T]]:
    """Make a method of a function that takes a `SeasonsContext`, with its parameters and docstring."""

    @functools.wraps(function)
    async def method(self: "Seasons", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await function(self._context, *args, **kwargs)

    # `help` and the reference would otherwise show the function's `context` in place of `self`.
    signature = inspect.signature(function)
    context, *rest = signature.parameters.values()
    own = inspect.Parameter("self", context.kind)
    vars(method)["__signature__"] = signature.replace(parameters=[own, *rest])
    return method


class Seasons:
    """Ranking seasons on an app's SQLite or PostgreSQL store.

    `validate(event)`, plain or async, judges each arriving event before it is stored. The event is
    held if that returns False or a reason as text, or raises.

    The store remembers which of the four hooks a season has, and refuses what would skip one.
    """

    def __init__(
        self,
        app: App,
        *,
        validate: Validate | None = None,
        provider: Provider | None = None,
        on_adjustment: Operation[Adjustment, Any] | None = None,
        on_entitlement: Operation[Entitlement, Any] | None = None,
    ) -> None:
        self.app, runtime = app, runtime_of(app)
        self._context = SeasonsContext(
            runtime,
            validate,
            provider,
            _hook_spec("on_adjustment", on_adjustment, Adjustment),
            _hook_spec("on_entitlement", on_entitlement, Entitlement),
        )
        if provider is not None:
            book = functools.partial(paying.book_after_transfer, self._context)
            TransferSender(app, provider, book).declare()
        runtime.features[Seasons] = self
        runtime.chores.append(sealing.SealingChore(self._context))

    # Seasons and their rules
    create = _method(catalog.create)
    create_sync = twin(create)
    add_rules = _method(catalog.add_rules)
    add_rules_sync = twin(add_rules)
    rule_versions = _method(catalog.list_rules)
    rule_versions_sync = twin(rule_versions)
    describe = _method(catalog.describe)
    describe_sync = twin(describe)
    list = _method(catalog.list_seasons)
    list_sync = twin(list)

    # Events
    submit = _method(ingest.submit)
    submit_sync = twin(submit)
    import_file = _method(importing.import_file)
    import_file_sync = twin(import_file)
    imports = _method(imports.imports)
    imports_sync = twin(imports)
    withdraw = _method(withdrawing.withdraw)
    withdraw_sync = twin(withdraw)
    watermark = _method(shards.watermark)
    watermark_sync = twin(watermark)
    held = _method(rulings.held)
    held_sync = twin(held)
    admit = _method(rulings.admit)
    admit_sync = twin(admit)
    void = _method(rulings.void)
    void_sync = twin(void)
    flag = _method(rulings.flag)
    flag_sync = twin(flag)

    # Standings
    standings = _method(standings)
    standings_sync = twin(standings)
    rank = _method(rank)
    rank_sync = twin(rank)
    seal = _method(sealing.seal)
    seal_sync = twin(seal)
    verify = _method(verifying.verify)
    verify_sync = twin(verify)

    # Rewards
    pay = _method(paying.pay)
    pay_sync = twin(pay)
    correct = _method(paying.correct)
    correct_sync = twin(correct)
    proposal = _method(proposals.proposal)
    proposal_sync = twin(proposal)
    approve = _method(deciding.approve)
    approve_sync = twin(approve)
    reject = _method(deciding.reject)
    reject_sync = twin(reject)
    awaiting = _method(approving.awaiting)
    awaiting_sync = twin(awaiting)
    resolve = _method(reviews.resolve)
    resolve_sync = twin(resolve)
    wallet = _method(wallets.wallet)
    wallet_sync = twin(wallet)
    spend = _method(wallets.spend)
    spend_sync = twin(spend)

    # Reports
    completion = _method(finishing.completion)
    completion_sync = twin(completion)
    reconcile = _method(reconciling.reconcile)
    reconcile_sync = twin(reconcile)
    explain = _method(explaining.explain)
    explain_sync = twin(explain)


def _hook_spec(
    hook: str, operation: Operation[Any, Any] | None, takes: type
) -> OperationSpec | None:
    """Return the spec of a hook's operation, if it can be deferred with what the hook gives."""
    if operation is not None and (
        not isinstance(operation, Operation)
        or spec_of(operation).handler.value_type is not takes
        or spec_of(operation).ephemeral
    ):
        raise Misuse(
            f"{hook} must be an operation that takes a duly.seasons.{takes.__name__} "
            "and is not ephemeral"
        )
    return None if operation is None else spec_of(operation)
