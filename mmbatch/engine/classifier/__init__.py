"""What is done with a trained classifier: predicting and exporting."""
