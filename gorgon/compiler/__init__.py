"""From a checkpoint to a library and its weights. Importing this package does not import TVM."""
