"""The keys under which the tracer keeps its notes in a node's metadata."""

SITE, TAPPED, OPERANDS = "gradtight.site", "gradtight.tapped", "gradtight.operands"
