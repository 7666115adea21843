"""The graph pass: finds norms, modulations, rotations and residuals in a traced graph, and fuses them."""
