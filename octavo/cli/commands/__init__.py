"""Each command declares its options, and passes them to the API function of the same name."""
