"""What the token ids say: where the numbers are, their digits, and which of them are given."""
