"""One module per area. Every `Race` at the top level of a module here is found and run."""
