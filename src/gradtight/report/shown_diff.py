"""A comparison for a prompt or a notebook."""

from dataclasses import dataclass

from gradtight.diff.compare.comparison import Comparison
from gradtight.report.diff_text import diff_text


@dataclass(frozen=True)
class ShownComparison(Comparison):
    """A comparison that prints as the command's does, and shows its pictures in a notebook."""

    names: tuple[str, str]

    def __repr__(self) -> str:
        return diff_text(self, *self.names)

    def _repr_html_(self) -> str:
        from gradtight.report.html import pages

        return pages.diff(self, *self.names, whole=False)
