"""Comparing saved settings with the program's, in words for an error."""

from typing import Any

# A changed width alters every tensor, and the first few say enough.
_MOST_LISTED = 4


def differences(saved: Any, now: Any, path: str) -> list[str]:
    if isinstance(saved, dict) and isinstance(now, dict):
        pairs = {key: (saved.get(key, ...), now.get(key, ...)) for key in saved | now}
        return [each for key, pair in pairs.items() for each in differences(*pair, f"{path}.{key}")]
    if saved == now or str(saved) == str(now) == "nan":
        return []
    return [f"{path} was {_shown(saved)} and is now {_shown(now)}"]


def shared_differences(saved: Any, now: Any, path: str) -> list[str]:
    """Keys on one side only are left out, since versions of torch add some. Milestones are keys too, and count."""
    if isinstance(saved, dict) and isinstance(now, dict) and not path.endswith("milestones"):
        keys = [key for key in saved if key in now]
    elif isinstance(saved, list) and isinstance(now, list) and len(saved) == len(now):
        keys = list(range(len(now)))
    else:
        return differences(saved, now, path)
    return [each for key in keys for each in shared_differences(saved[key], now[key], f"{path}.{key}")]


def listed(found: list[str]) -> str:
    more = [f"and {len(found) - _MOST_LISTED} more"] if len(found) > _MOST_LISTED else []
    return "; ".join(found[:_MOST_LISTED] + more)


def _shown(value: Any) -> str:
    if value is ...:
        return "absent"
    return "present" if isinstance(value, dict) else f"{value!s:.200}"
