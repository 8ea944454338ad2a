"""Reading autograd graphs, and running a backward that touches nothing but its own parameters."""
