"""The paper's own experiments: its ablation, its published figures, and running its tables."""
