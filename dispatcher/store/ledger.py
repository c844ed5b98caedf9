"""The ledger: what ended attempts and gone workers cost, and each user's account."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, func, select

from dispatcher.core.changes import Changes
from dispatcher.model.money import BILL_USES, JOB_USES
from dispatcher.model.users import Account
from dispatcher.store import rows
from dispatcher.store.bulk import inserting, upserting
from dispatcher.store.schema import accounts, costs

_ACCOUNTS = upserting(accounts, "user account")
_CHARGES = inserting(
    costs,
    "subject day pool use user app dollars",
    "ON CONFLICT (subject, day, pool, use) "
    "DO UPDATE SET dollars = costs.dollars + excluded.dollars",
)


def write(db: Connection, changes: Changes) -> None:
    """Add the new charges to the ledger's daily sums, and save the accounts that changed."""
    sums: defaultdict[tuple[Any, ...], float] = defaultdict(float)
    payers = {}
    for charge in changes.charges:
        sums[charge.subject, charge.day, charge.pool, charge.use] += charge.dollars
        payers[charge.subject] = charge.user, charge.app
    charges = (
        (subject, day, pool, use, *payers[subject], dollars)
        for (subject, day, pool, use), dollars in sums.items()
    )
    _CHARGES.run(db, charges)
    changed = changes.accounts.items()
    _ACCOUNTS.run(db, ((user, rows.ACCOUNT.dump_json(each).decode()) for user, each in changed))


def load_accounts(db: Connection) -> dict[str, Account]:
    """Return each user's fair-share usage and recent spending, by user."""
    return {user: rows.ACCOUNT.validate_json(each) for user, each in db.execute(select(accounts))}


def load_last_bill(db: Connection) -> dict[int, float]:
    """Return the last day on record, if it has a bill, with the dollars of that bill so far."""
    last_day = db.scalar(select(func.max(costs.c.day)))
    query = select(costs.c.day, func.sum(costs.c.dollars)).where(
        costs.c.day == last_day, costs.c.use.in_(BILL_USES)
    )
    return dict(db.execute(query.group_by(costs.c.day)).all())


def costs_of_jobs(db: Connection, jobs: Collection[str]) -> dict[str, float]:
    """Return, by job, the dollars for its ended attempts, on whichever of its containers."""
    query = select(costs.c.subject, func.sum(costs.c.dollars)).where(
        costs.c.subject.in_(jobs), costs.c.use.in_(JOB_USES)
    )
    return dict(db.execute(query.group_by(costs.c.subject)).all())
