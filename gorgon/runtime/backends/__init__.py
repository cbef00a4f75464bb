"""The devices that a library can be loaded on."""
