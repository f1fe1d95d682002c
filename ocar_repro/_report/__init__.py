"""`ocar report`: from a folder of finished runs to tables and figures.

`summary` groups the runs into tables and rows. `tables` turns those into cells of text, which
`formats` and `latex` write out. `figures` and `ablation` draw, and `report` writes the files.
"""
