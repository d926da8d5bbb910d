"""Training under MMEngine: launching, the loops and checkpoints. Also labelling and export."""
