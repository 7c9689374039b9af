"""Place attention: digits attend to each other by their difference in place, which is the same at any length.

A digit's *place* is its power of ten: 0 for units, 1 for tens, -1 for the first decimal. To write the tens of
`305 + 17`, a model needs the 0 and the 1, which have the place 1, and the units below them for the carry.

1. `digit_roles.py` gives each token its place. A number's *length*, its count of whole digits, comes with its `<num>`,
   and its digits count down from that. Where the model writes the number, `length.py` predicts the length.
2. `attention.py` sorts each pair of a query and a key by d, the key's place less the query's. Each head of each layer
   has a learned bias for each d near 0. So a head finds a digit's partner by favouring one d, in all earlier numbers
   alike, and ordinary attention picks among those. A token predicts the next, which is one place lower: the partners
   of the digit that is about to be written are at d = -1.
3. `bias.py` adds that bias to the attention mask of any backbone. `support.py` tries whether a backbone can take it.

The rest of the model meets it at two points: `build_inputs.py` calls `PlaceAttention`, and the projection calls its
`LengthPredictor`.
"""
