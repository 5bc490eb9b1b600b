"""Methods, scores, statistics and the published results."""
