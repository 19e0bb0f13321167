"""Between text and tokens: templates, detokenizing, stop strings, tools and reasoning."""
