"""The ledger of what is in each gradient, and the rules that read it."""
