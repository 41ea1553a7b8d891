"""The evidence for a parameter's role and layout: its layer, its name and its neighbours."""
