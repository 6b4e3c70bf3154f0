"""The working folder, sent with a job so that no image has to be built."""
