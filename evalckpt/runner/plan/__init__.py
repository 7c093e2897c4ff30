"""Working out which jobs are left, from the dataset and the saved results. No user code runs."""
