"""The keys that the review page lists."""

from sqlalchemy import Text, cast, select

from broker.dashboard.queries import search
from broker.keys.reasons import Reason
from broker.model import KeyState, Principal
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot


class Review(search.Words):
    reason: Reason | None = None


def find(
    db: Snapshot, who: Principal, wanted: Review, size: int = search.PAGE_SIZE
) -> search.Found:
    """One page of pairs of a VM and a held key.

    A ban outlasts the key's approval and its VM, and can only be lifted through the key. So the
    reason `banned` lists every key that has it.
    """
    # Subqueries, since in a join SQLite would start from all the VMs, not from the few held keys.
    its_vm = select(Instance.name).where(Instance.ref == Key.ref).correlate(Key)
    listed = its_vm.where(*wanted.conditions(db, who))
    query = select(Key.ref, Key.fingerprint)
    if wanted.reason is not Reason.BANNED:
        listed = listed.where(Instance.gone_at.is_(None))
        query = query.where(Key.state == KeyState.HELD)
    if wanted.reason:
        query = query.where(cast(Key.reasons, Text).contains(f'"{wanted.reason}"'))
    query = query.where(listed.exists()).order_by(
        its_vm.scalar_subquery(), Key.ref, Key.first_seen_at, Key.fingerprint
    )
    found = search.paged(db, query, wanted.page, size)
    vms = search.load(db, [row.ref for row in found.rows])
    pairs = [(vm, vm.keys[row.fingerprint]) for vm, row in zip(vms, found.rows, strict=True)]
    return found._replace(rows=pairs)
