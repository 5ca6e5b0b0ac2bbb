"""The halves of verify and benchmark that every chunked language model shares."""
