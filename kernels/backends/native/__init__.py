"""What the compiled backends share."""
