"""What must hold after a drill. Each check yields what it finds wrong."""

from collections import Counter

from duly.model.states import TERMINAL

_ENDINGS = {f"operation.{state}" for state in TERMINAL}


def check_journal(operation_id, records):
    if [record.sequence for record in records] != list(range(1, len(records) + 1)):
        yield f"the journal of {operation_id} has a gap"
    if [record for record in records if record.event in _ENDINGS] != records[-1:]:
        yield f"the journal of {operation_id} does not end in its only terminal record"


def check_books(transfers, applied, balances):
    """`applied` has a transfer's number for each time that its writes were committed."""
    times, owed = Counter(applied), Counter()
    for transfer in transfers:
        if times[transfer.number] != (0 if transfer.refused else 1):
            yield f"applied {times[transfer.number]} times: {transfer}"
        if not transfer.refused:
            owed[transfer.payer] -= transfer.amount
            owed[transfer.payee] += transfer.amount
    for account, balance in balances:
        if balance != owed[account]:
            yield f"account {account} holds {balance}, and should hold {owed[account]}"
