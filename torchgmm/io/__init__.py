"""Tables and saved models, as files."""
