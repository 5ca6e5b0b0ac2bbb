"""Running a language model that is cut into chunks, each with its own cache."""
