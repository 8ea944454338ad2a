"""Cutting a batch into microbatches, so that the update is still that of the whole batch."""
