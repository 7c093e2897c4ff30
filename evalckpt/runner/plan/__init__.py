"""What is left to do, worked out from the dataset and the saved results. Nothing is called."""
