"""Reports as self-contained pages. Each module lays out one picture, and a template draws it."""
