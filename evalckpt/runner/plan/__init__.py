"""Works out which jobs are left, from the dataset and the saved results. It calls no task."""
