"""Series and their covariates, laid out on one calendar."""
