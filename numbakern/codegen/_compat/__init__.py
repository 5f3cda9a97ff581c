"""Every name of Numba and numpy that we use and that they do not promise to keep.

Nothing compiles without those in `names.py`. The others only cost speed.
"""
