"""What a comparison could not check, gathered as it goes."""

MOST_NOTES = 40


class Notes:
    def __init__(self) -> None:
        self.remarks: dict[str, None] = {}
        self.withheld: dict[str, None] = {}

    def add(self, sentence: str) -> None:
        """Something that would show in the gradients or the weights if it mattered."""
        _keep(self.remarks, sentence)

    def withhold(self, sentence: str) -> None:
        """Something that may hide a difference in them."""
        _keep(self.withheld, sentence)


def _keep(sentences: dict[str, None], sentence: str) -> None:
    sentences[sentence if len(sentences) < MOST_NOTES or sentence in sentences else "and more"] = None
