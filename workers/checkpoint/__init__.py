"""Finding a checkpoint's files and reading one rank's slices from them."""
