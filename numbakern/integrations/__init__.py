"""numbakern inside other libraries: `transformers` and `gpt_fast`."""
