"""Every private torch name that gradtight relies on, each with its reason, and the tools built directly on them.

`check.py` says how a name is declared. `tests/test_structure.py` refuses one anywhere else but in FSDP2's own file.
"""
