"""The audit: an observer tells what a program does, a ledger follows each gradient, and rules judge both."""
