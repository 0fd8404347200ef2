"""The model of our own classes. It is this rank's stage, and its methods reach the other stages."""
