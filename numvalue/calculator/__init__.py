"""The calculator head: a pretrained LM chooses a calculation, and fixed code writes its exact result.

1. `reader.py` follows a text token by token. It finds the numbers so far, and each place where one may begin.
2. There, `head.py` reads the backbone's states, and gives a probability to each *program*: an operation, and the
   earlier numbers that it takes. `programs.py` runs one, and `expressions.py` reads a written `3 * (4 + 5) =`.
3. If one result is likely enough, `mixture.py` moves that share of the probability to its tokens.
4. `loss.py` trains the head on plain text: a written number teaches all the programs that give it.

`model.py` joins these, `storage.py` saves the result without its backbone, and `made_up.py` writes training text.
"""
