"""`archfit report`: what an owner of a card sends to those who do not have one."""
