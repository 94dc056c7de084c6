"""What a model predicts, and whether the data agree."""
