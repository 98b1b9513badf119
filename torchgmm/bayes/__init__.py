"""MAP and variational fits. Only `program`, and the modules that import it, need Pyro."""
