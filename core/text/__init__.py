"""Between text and tokens: the tokenizer, chat templates and the detokenizer."""
