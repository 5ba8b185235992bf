"""Who writes and who reads which piece. Pure: shapes and ranks in, decisions out.

`boxes` has the geometry. No rank sees the whole layout: `directory` sends questions about an array to one rank.
"""
