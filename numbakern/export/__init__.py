"""Writing GGUF files, as `numbakern export` does.

    a GGUF file ─ of_file ───┬─ Contents ─ merged ─ write
    a folder ──── of_folder ─┘               │
    an adapter ── changes ───────────────────┴─ or llama.cpp's adapter file

`Contents` holds no values. Each tensor is read, changed and rounded when its turn comes.
"""
