"""One file for each family: its block, its settings and the names of its weights. `registry` lists them."""
