"""What inference returns, and what is computed from it: summaries, predictions, files and figures."""
