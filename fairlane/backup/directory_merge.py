"""Merges a backup's tenants, keys and audit log with the current ones. Nothing that was shut off comes back on."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count

import msgspec
from msgspec.structs import replace

from fairlane.backup.report import Report, counted, listed
from fairlane.tenancy.admin_keys import ADMIN_KEY, ROOT_HASH, AdminKey
from fairlane.tenancy.catalogue import ALIAS, MODEL_ORDER
from fairlane.tenancy.documents import encode
from fairlane.tenancy.payments import Entry, total_of
from fairlane.tenancy.records import AuditEntry, Key, Tenant
from fairlane.tenancy.step_settings import STEP_SETTINGS
from fairlane.tenancy.store_api import CREDITED, KEY, PLAN, PRICING, TENANT
from fairlane.tenancy.stores.sqlite.change_log import DirectoryCopy
from fairlane.tenancy.webhooks import WEBHOOK

Documents = dict[tuple[str, str], str]

_UNKNOWN_TIME = 0  # the `created_at` of a tenant of which only its id is known


def overlay(older: Documents, newer: Documents) -> Documents:
    """The newer documents win, but a key stays revoked or rotated, and a tenant deleted, if either says so.

    Plans and prices say themselves which is newer.
    """
    merged = older | newer
    for kind, name in older.keys() & newer.keys():
        bodies = (older[kind, name], newer[kind, name])
        if kind == KEY and bodies[0] != bodies[1]:
            old, new = (msgspec.json.decode(body, type=Key) for body in bodies)
            ends = {
                "revoked_at": new.revoked_at or old.revoked_at,
                "expires_at": min(filter(None, (old.expires_at, new.expires_at)), default=None),
                "replaced_by": new.replaced_by or old.replaced_by,
            }
            merged[kind, name] = encode(replace(new, **ends))
        elif bodies[0] != bodies[1] and _first_wins(kind, *bodies):
            merged[kind, name] = bodies[0]
    return merged


def _first_wins(kind: str, first: str, second: str) -> bool:
    with suppress(ValueError, LookupError):  # either may be damaged
        if kind in (PLAN, PRICING, ALIAS, MODEL_ORDER, STEP_SETTINGS):
            return bool(msgspec.json.decode(first)["updated_at"] > msgspec.json.decode(second)["updated_at"])
        if kind in (TENANT, WEBHOOK, ADMIN_KEY):
            return bool(msgspec.json.decode(first)["revoked_at" if kind == ADMIN_KEY else "deleted"])
    return False


class DirectoryMerge:
    """Tenants' settings go back to the backup's. Every other change since is kept."""

    def __init__(self, backup: DirectoryCopy, current: DirectoryCopy, report: Report) -> None:
        self._backup = backup
        self._current = current
        self._report = report
        in_backup = set(backup.audit.values())
        self._newer = {position: entry for position, entry in current.audit.items() if entry not in in_backup}
        self._newer_entries = list(parse_entries(self._newer.values()))
        # Two stores that share no audit entry have separate histories, as when a new server has been started once.
        self._is_other_store = (
            bool(backup.audit and current.audit) and self._newer == current.audit and not current.has_gaps
        )
        self.displaced: set[str] = set()  # current tenants whose ids are those of other tenants in the backup
        self.merged = DirectoryCopy(overlay(backup.documents, current.documents), dict(backup.audit))
        self._merge_tenants()
        self._merge_keys()
        self._merge_admin_key()
        self._merge_prices()
        self._add_up_credits()
        self._merge_audit()

    def tenants(self) -> Iterator[Tenant]:
        return (_tenant(body) for (kind, _), body in self.merged.documents.items() if kind == TENANT)

    def reserve(self, tenant_ids: Iterable[str]) -> None:
        """Makes a suspended tenant for each id that has none, so that no new one inherits its files, bills or keys."""
        documents = self.merged.documents
        owners = {msgspec.json.decode(body, type=Key).tenant for (kind, _), body in documents.items() if kind == KEY}
        if unknown := {name for name in (*tenant_ids, *owners) if (TENANT, name) not in documents}:
            documents.update({(TENANT, name): encode(Tenant(name, _UNKNOWN_TIME, suspended=True)) for name in unknown})
            self._report.notes.append(f"Suspended, as their settings are lost: {listed(unknown)}")

    def lock_everyone_out(self) -> None:
        for tenant in list(self.tenants()):
            self.merged.documents[TENANT, tenant.id] = encode(replace(tenant, suspended=True))
        self.merged.documents.pop(ROOT_HASH, None)
        for (kind, name), body in list(self.merged.documents.items()):
            if kind == ADMIN_KEY:
                key = msgspec.json.decode(body, type=AdminKey)
                self.merged.documents[kind, name] = encode(replace(key, revoked_at=int(time.time())))

    def _merge_tenants(self) -> None:
        reverted = []
        added = []
        shut_off = []
        updated = {entry.tenant for entry in self._newer_entries if entry.action == "tenant.update"}
        was_repaired = self._current.has_gaps or any(entry.action == "repair" for entry in self._newer_entries)
        for name, body in self._current_documents(TENANT):
            current = _tenant(body)
            if (TENANT, name) not in self._backup.documents:
                added.append(name)
                continue
            chosen = old = _tenant(self._backup.documents[TENANT, name])
            if _UNKNOWN_TIME in (old.created_at, current.created_at):
                chosen = old if old.created_at and not current.deleted else current
            elif self._is_other_store or old.created_at != current.created_at:
                self.displaced.add(name)
            elif current.deleted:
                chosen = current
            elif not old.deleted and (name in updated or was_repaired):
                chosen = replace(old, suspended=old.suspended or current.suspended)
                if chosen != current:
                    reverted.append(name)
            if old.active and not chosen.active:
                shut_off.append(name)
            self.merged.documents[TENANT, name] = encode(chosen)
        if reverted:
            self._report.losses.append(f"Changes since the backup to the settings of these tenants: {listed(reverted)}")
        if added and self._backup.audit:
            self._report.notes.append(f"Kept {counted(len(added), 'tenant')} that the backup lacks: {listed(added)}")
        if shut_off:
            self._report.notes.append(f"Still suspended or deleted: {listed(shut_off)}")

    def _merge_keys(self) -> None:
        shut_off = 0
        for name, body in self._current_documents(KEY):
            key = msgspec.json.decode(body, type=Key)
            old = self._backup.documents.get((KEY, name))
            if old is None and key.tenant in self.displaced:
                self.merged.documents[KEY, name] = encode(replace(key, revoked_at=int(time.time())))
            elif old and msgspec.json.decode(old, type=Key) != key and (key.revoked_at or key.replaced_by):
                shut_off += 1
        if shut_off:
            self._report.notes.append(f"Still revoked or rotated: {counted(shut_off, 'key')}")

    def _merge_admin_key(self) -> None:
        old = self._backup.documents.get(ROOT_HASH)
        if old in (None, self.merged.documents.get(ROOT_HASH)):
            return
        was_replaced = any(entry.action.startswith("admin_key.") for entry in self._newer_entries)
        if (was_replaced or self._current.has_gaps) and not self._is_other_store:
            self._report.notes.append("Kept the admin key, which is newer than the backup's")
        else:
            self.merged.documents[ROOT_HASH] = self._backup.documents[ROOT_HASH]
            self._report.notes.append("The admin key is now the backup's")

    def _merge_prices(self) -> None:
        """A new server has stored its settings at its first start, which makes them no newer than the backup's."""
        if self._is_other_store:
            kept = {
                key: body
                for key, body in self._backup.documents.items()
                if key[0] in (PLAN, PRICING, ALIAS, MODEL_ORDER)
            }
            if any(self._current.documents.get(key, body) != body for key, body in kept.items()):
                self._report.notes.append("Prices, plans, models and aliases are now the backup's")
            self.merged.documents.update(kept)

    def _add_up_credits(self) -> None:
        """Every credit that either side knows counts, once."""
        credits: dict[str, list[Entry]] = {}
        for (kind, _), body in self.merged.documents.items():
            if kind.startswith("credit:"):
                credits.setdefault(kind.removeprefix("credit:"), []).append(msgspec.json.decode(body, type=Entry))
        self.merged.documents.update({(CREDITED, name): encode(total_of(each)) for name, each in credits.items()})

    def _merge_audit(self) -> None:
        """An entry keeps its cursor if that is free."""
        audit = self.merged.audit
        later = count(max(self._backup.end, self._current.end) + 1)
        for position, entry in sorted(self._newer.items()):
            audit[next(later) if position in audit else position] = entry

    def _current_documents(self, wanted: str) -> Iterator[tuple[str, str]]:
        return ((name, body) for (kind, name), body in self._current.documents.items() if kind == wanted)


def parse_entries(entries: Iterable[str]) -> Iterator[AuditEntry]:
    """Those that are not damaged."""
    for entry in entries:
        with suppress(ValueError):
            yield msgspec.json.decode(entry, type=AuditEntry)


def _tenant(body: str) -> Tenant:
    return msgspec.json.decode(body, type=Tenant)
