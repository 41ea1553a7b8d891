"""Everything about the formats that earlier releases saved.

An upgrade runs once, while data is loaded, and gives today's data. Only loading functions call it.
"""
