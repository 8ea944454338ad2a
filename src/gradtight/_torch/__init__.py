"""Every private torch name that gradtight relies on, each with its reason."""
