"""Names what differs between two manifests, and which of it would break stored data."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from duly.manifest.compatibility import breaks
from duly.manifest.manifest import Data, Declared, Manifest, ManifestError

_ABSENT = object()
_LONGEST = 120
_APART = {"value", "outcome", "workflow", "signals"}


@dataclass(frozen=True, slots=True)
class ManifestChange:
    """One difference. It is `breaking` if a stored value, outcome or signal may no longer be read."""

    subject: str
    what: str
    breaking: bool = False

    def __str__(self) -> str:
        return f"{'BREAKING' if self.breaking else 'changed'}: {self.subject}: {self.what}"


def compare(old: Manifest, new: Manifest) -> list[ManifestChange]:
    """Return the changes, those that break first. There are none if the manifests are equal.

    Duly's own types change with its releases and not with the app, so only their presence counts.
    """
    changes = [
        ManifestChange(f"module {m}", "removed") for m in old.modules if m not in new.modules
    ]
    changes += [ManifestChange(f"module {m}", "added") for m in new.modules if m not in old.modules]
    for name in sorted(old.operations.keys() | new.operations.keys()):
        subject, before, after = f'"{name}"', old.operations.get(name), new.operations.get(name)
        if before is None:
            changes.append(ManifestChange(subject, "added"))
        elif after is None:
            changes.append(
                ManifestChange(subject, "removed; no worker would run its stored operations", True)
            )
        elif not (before.built_in and after.built_in):
            plain = [e.model_dump(exclude=_APART) for e in (before, after)]
            changes += [ManifestChange(subject, what) for what in _differences(plain[0], plain[1])]
            changes += _data(f"{subject} value", before.value, after.value)
            changes += _data(f"{subject} outcome", before.outcome, after.outcome)
            changes += _workflow(subject, before, after)
    for what in _differences(_schedules(old), _schedules(new)):
        changes.append(ManifestChange("schedule", what))
    return sorted(changes, key=lambda change: not change.breaking)


def refuse_mismatch(built: Manifest, actual: Manifest, path: Path) -> None:
    """Raise, with each change as a note, unless the app is what its manifest says."""
    if changes := compare(built, actual):
        error = ManifestError(
            f"the app does not match {path}; run duly build, and ship both together"
        )
        for change in changes:
            error.add_note(f"  {change}")
        raise error


def _workflow(subject: str, old: Declared, new: Declared) -> Iterator[ManifestChange]:
    if old.workflow != new.workflow:
        now = "is now a workflow" if new.workflow else "is no longer a workflow"
        yield ManifestChange(
            subject, f"{now}, so what is stored would not run; give it a new name", True
        )
        return
    for name in sorted(old.signals.keys() | new.signals.keys()):
        signal = f'{subject} signal "{name}"'
        if name not in old.signals:
            yield ManifestChange(signal, "added")
        elif name not in new.signals:
            yield ManifestChange(
                signal, "removed; a run that has it, or waits for it, cannot go on", True
            )
        else:
            yield from _data(signal, old.signals[name], new.signals[name])


def _data(subject: str, old: Data, new: Data) -> Iterator[ManifestChange]:
    if old.shape != new.shape:
        yield from (ManifestChange(subject, what, True) for what in breaks(old.shape, new.shape))
        for what in _differences(_outline(old), _outline(new)):
            yield ManifestChange(subject, what)
    for what in _differences(old.sensitive, new.sensitive):
        yield ManifestChange(subject, f"the sensitive mark of {what}")


def _outline(data: Data) -> dict[str, Any]:
    """The schema, with its fields and models under the names that a reader knows them by."""

    def spread(schema: dict[str, Any]) -> dict[str, Any]:
        fields = {f"field {k}": v for k, v in schema.pop("properties", {}).items()}
        models = {f"model {k}": spread(v) for k, v in schema.pop("$defs", {}).items()}
        return schema | fields | models

    return spread(data.shape.written())


def _schedules(manifest: Manifest) -> dict[str, Any]:
    named, counts = {}, Counter[str]()
    for schedule in manifest.schedules:
        counts[schedule.name] += 1
        nth = f" ({counts[schedule.name]})" if counts[schedule.name] > 1 else ""
        named[f'"{schedule.name}"{nth}'] = schedule.model_dump(exclude={"name"})
    return named


def _differences(old: object, new: object, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            below = f"{path} {key}".lstrip()
            yield from _differences(old.get(key, _ABSENT), new.get(key, _ABSENT), below)
    elif old is _ABSENT:
        yield f"{path} is added: {_spell(new)}"
    elif new is _ABSENT:
        yield f"{path} is removed"
    elif old != new:
        yield f"{path} was {_spell(old)}, and is {_spell(new)}"


def _spell(data: object) -> str:
    text = json.dumps(data, ensure_ascii=False, sort_keys=True)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
