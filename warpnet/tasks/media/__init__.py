"""Image files and arrays to what a network reads."""
