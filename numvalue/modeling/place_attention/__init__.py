"""Place attention: digits attend to each other by their difference in place, which is the same at any length.

A digit's *place* is its power of ten: 0 for units, 1 for tens, -1 for the first decimal. Below, the model has written
the 3 of the answer 322. That 3 is the query, and the next digit's *partners* are the tens of both operands:

    token   <num>  3  0  5  +  <num>  1  7  =  <num>  3
    place     3    2  1  0  3    2    1  0  3    3    2
    d              0 -1 -2           -1 -2            0

1. `digit_roles.py` gives each token its place. A number's *length* comes with the `<num>` token before it, and its
   digits count down from that. A prompt's numbers have their true lengths. For one that the model writes, `length.py`
   predicts it, and `build_inputs.py` passes the likeliest on. A wrong one shifts the places, and nothing corrects it.
2. `attention.py` sorts each pair of a query and a key by d, the key's place less the query's. Each head of each layer
   has a learned bias for each d near 0. A token predicts the digit one place below its own, so the partners are at
   d = -1, and the carry comes from d = -2. Among the keys with one d, ordinary attention picks.
   A carry can come from further down: `chains.py` has the heads that search for it.
3. `bias.py` adds that bias to the attention mask of any backbone, and `blocks.py` keeps a long row's from ever being
   whole. `support.py` tries whether a backbone can take it.

The model meets it twice: `build_inputs.py` calls `PlaceAttention`, and `parts/projection.py` calls `LengthPredictor`.
"""
