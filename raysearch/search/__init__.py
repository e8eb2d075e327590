"""What to measure, and the search that the predictors guide."""
