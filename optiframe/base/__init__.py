"""The foundation of the package: the array interface, trees, typed fields and file writing."""
