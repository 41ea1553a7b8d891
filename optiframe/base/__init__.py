"""What all else rests on: the array interface, trees, typed fields and files."""
